//! Advice for a GPU that was asked for MIG and reports none. No decision rests on it.

use gpuwright_model::{Gpu, Refusal};

/// Workstation cards hide MIG in the display mode that they ship in.
/// Each row is part of the product name, the oldest driver with MIG, and the oldest vBIOS where one is known.
const WORKSTATION_CARDS: [(&str, &str, Option<&str>); 4] = [
    ("RTX PRO 6000 Blackwell Max-Q", "575.51.03", Some("98.02.6A.00.00")),
    ("RTX PRO 6000 Blackwell Workstation", "575.51.03", Some("98.02.55.00.00")),
    ("RTX PRO 5000 Blackwell", "575.57.08", Some("98.02.73.00.00")),
    ("RTX PRO", "575.51.03", None),
];

/// For a GPU whose model has MIG and which reports none, the likely cause and the way out.
pub fn withheld_mig(gpu: &Gpu) -> Option<Refusal> {
    let is_workstation =
        WORKSTATION_CARDS.iter().any(|(name, _, vbios)| vbios.is_some() && gpu.product.contains(name));
    (gpu.mig.is_none()
        && gpu.vgpu_host.is_none()
        && (is_workstation || matches!(gpu.compute_capability, (8, 0) | (9 | 10, _))))
    .then(|| no_mig(gpu))
}

pub(crate) fn no_mig(gpu: &Gpu) -> Refusal {
    let card = WORKSTATION_CARDS.iter().find(|(name, ..)| gpu.product.contains(name));
    let advice = match (card, gpu.compute_capability) {
        (Some((_, driver, vbios)), _) => {
            let needs =
                vbios.map_or("a recent vBIOS".to_owned(), |version| format!("vBIOS {version} or later"));
            let has = gpu.vbios.as_ref().map_or(String::new(), |version| format!(" (it has {version})"));
            format!(
                "it is probably in graphics display mode: switch it to compute with NVIDIA's \
                 DisplayModeSelector and reboot. MIG also needs driver {driver} or later and {needs}{has}"
            )
        }
        (None, (8, 0) | (9 | 10, _)) => {
            "GPUs of its generation have MIG, so the driver may be too old for it, or this is a vGPU guest"
                .to_owned()
        }
        (None, _) => "leave it out of the config, or set mig-enabled: false for it".to_owned(),
    };
    Refusal::NoMig { product: gpu.product.clone(), advice }
}
