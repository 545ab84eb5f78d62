//! The answer to `Allocate`, as NVIDIA's device plugin gives it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gpuwright_model::{
    ContainerEdits, DeviceId, DeviceNode, DriverFiles, GpuUuid, HostFile, IdStrategy, Inventory,
    ListStrategy, PluginSettings, ResourceName,
};

pub(crate) const VENDOR: &str = "k8s.device-plugin.nvidia.com";
const MOUNTS: &str = "/var/run/nvidia-container-devices";
pub(crate) const IMEX: &str = "imex-channel";

/// All that is needed to answer, worked out beforehand, since the kubelet waits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Handover {
    pub settings: PluginSettings,
    pub files: DriverFiles,
    /// For each device, `<gpu>` or `<gpu>:<slot>`.
    pub(crate) indices: BTreeMap<DeviceId, String>,
}

impl Handover {
    pub fn new(inventory: &Inventory, settings: PluginSettings, files: DriverFiles) -> Self {
        let indices = inventory.gpus.iter().flat_map(|gpu| {
            let index = inventory.driver_index(gpu.index);
            let parts = gpu
                .instances()
                .iter()
                .flat_map(|gi| &gi.compute)
                .map(move |ci| (ci.uuid.clone(), format!("{index}:{}", ci.slot)));
            parts.chain([(gpu.uuid.device(), index.to_string())])
        });
        Self { settings, files, indices: indices.collect() }
    }

    pub fn covers(&self, device: &DeviceId) -> bool {
        self.indices.contains_key(&device.physical())
    }

    pub(crate) fn name(&self, device: &DeviceId, strategy: IdStrategy) -> String {
        self.indices
            .get(device)
            .filter(|_| strategy == IdStrategy::Index)
            .map_or(device.to_string(), String::clone)
    }

    /// The CDI classes besides `gpu` that are switched on and that this machine has, with the device to ask for.
    pub(crate) fn extras(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let PluginSettings { imex_channel, gdrcopy, gds, mofed, .. } = self.settings;
        let all = [
            (IMEX, "0", imex_channel),
            ("gdrcopy", "all", gdrcopy),
            ("gds", "all", gds),
            ("mofed", "all", mofed),
        ];
        all.into_iter()
            .filter(|(class, _, on)| *on == Some(true) && self.files.extras.contains_key(class))
            .map(|(class, name, _)| (class, name))
    }

    /// `unique` tells this answer's annotation from those of the pod's other containers.
    pub fn answer(
        &self,
        resource: &ResourceName,
        requested: &[DeviceId],
        unique: &str,
    ) -> Result<ContainerEdits, String> {
        let (settings, scheme) = (&self.settings, self.settings.scheme());
        if scheme.sharing.one_per_request && requested.len() > 1 && requested.iter().any(DeviceId::is_replica)
        {
            return Err(format!(
                "invalid request: maximum request size for shared resources is 1; found {}",
                requested.len()
            ));
        }
        let mut devices = Vec::new();
        requested
            .iter()
            .map(DeviceId::physical)
            .for_each(|device| devices.extend((!devices.contains(&device)).then_some(device)));
        let names: Vec<_> = devices
            .iter()
            .map(|device| self.name(device, settings.id_strategy.unwrap_or_default()))
            .collect();
        let has_imex = self.extras().any(|(class, _)| class == IMEX);

        let mut edits = ContainerEdits::default();
        let mut env = Vec::new();
        if settings.lists_by(ListStrategy::Envvar) {
            env.push(("NVIDIA_VISIBLE_DEVICES", names.join(",")));
            env.extend(has_imex.then(|| ("NVIDIA_IMEX_CHANNELS", "0".to_owned())));
        }
        if settings.lists_by(ListStrategy::VolumeMounts) {
            env.push(("NVIDIA_VISIBLE_DEVICES", MOUNTS.to_owned()));
            let marks = names.iter().map(String::as_str).chain(has_imex.then_some("imex/0"));
            edits.mounts.extend(
                marks
                    .map(|name| HostFile { path: Path::new(MOUNTS).join(name), on_host: "/dev/null".into() }),
            );
        }
        let extras = self.extras().map(|(class, name)| format!("{VENDOR}/{class}={name}"));
        let cdi: Vec<_> = names.iter().map(|name| format!("{VENDOR}/gpu={name}")).chain(extras).collect();
        if settings.lists_by(ListStrategy::CdiAnnotations) {
            let prefix = settings.annotation_prefix.as_deref().unwrap_or("cdi.k8s.io/");
            edits.annotations.insert(format!("{prefix}nvidia-device-plugin_{unique}"), cdi.join(","));
        }
        if settings.lists_by(ListStrategy::CdiCri) {
            edits.cdi_devices = cdi;
        }
        let mps = devices.first().and_then(|device| scheme.mps(&GpuUuid::new(device.uuid())));
        if mps.is_some_and(|(name, _)| name == *resource) {
            let pipe = PathBuf::from(format!("/mps/{resource}/pipe"));
            env.push(("CUDA_MPS_PIPE_DIRECTORY", pipe.display().to_string()));
            edits
                .mounts
                .push(HostFile { path: pipe, on_host: settings.mps_root().join(format!("{resource}/pipe")) });
            edits.mounts.push(HostFile { path: "/dev/shm".into(), on_host: settings.mps_root().join("shm") });
        }
        let switches = [
            ("NVIDIA_GDRCOPY", settings.gdrcopy),
            ("NVIDIA_GDS", settings.gds),
            ("NVIDIA_MOFED", settings.mofed),
        ];
        env.extend(
            switches
                .into_iter()
                .filter(|(_, on)| *on == Some(true))
                .map(|(name, _)| (name, "enabled".to_owned())),
        );
        if settings.pass_device_specs == Some(true)
            && [ListStrategy::Envvar, ListStrategy::VolumeMounts].iter().any(|by| settings.lists_by(*by))
        {
            let own = devices.iter().filter_map(|device| self.files.nodes.get(device)).flatten();
            let imex =
                self.files.extras.get(IMEX).filter(|_| has_imex).into_iter().flat_map(|(nodes, _)| nodes);
            for DeviceNode { file, .. } in self.files.control_nodes.iter().chain(own).chain(imex) {
                edits.devices.extend((!edits.devices.contains(file)).then(|| file.clone()));
            }
        }
        edits.env = env.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        Ok(edits)
    }
}
