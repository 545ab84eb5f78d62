//! What a scheduler that takes the first fit makes of the ResourceSlices.

use fastrand::Rng;
use gpuwright_model::{DraFeatures, ExposedVia, GpuIndex, Inventory, MigMode, ProfileId};
use gpuwright_planner::dra::{GpuSlice, SliceDevice, dra_devices, slices};
use gpuwright_sim::{Machine, catalogue, parse_spec};
use gpuwright_testbed::first_fit;
use serde_json::Value;

fn slices_of(machine: &mut Machine, separate_counter_slices: bool) -> Vec<Value> {
    let describe =
        |index| machine.set_mode(index, MigMode::On).map(|_| machine.describe(index).unwrap()).unwrap();
    let inventory = Inventory { gpus: (0..9).map(GpuIndex).map(describe).collect(), ..Inventory::default() };
    let gpu_slice = |gpu| {
        let devices = dra_devices(gpu, ExposedVia::OnDemand)
            .into_iter()
            .map(|part| SliceDevice { part, taint: None })
            .collect();
        GpuSlice { gpu: gpu.clone(), devices, foreign_slots: Some(Vec::new()) }
    };
    let features = DraFeatures { counters: true, taints: true, separate_counter_slices };
    slices(&inventory, &inventory.gpus.iter().map(gpu_slice).collect::<Vec<_>>(), features)
}

fn devices(slice: &Value) -> &[Value] {
    slice["devices"].as_array().map_or(&[], Vec::as_slice)
}

#[test]
fn on_every_model_the_counters_allow_exactly_what_the_driver_does_within_the_apis_limits() {
    let mut random = Rng::with_seed(1);
    for model in catalogue().iter().filter(|model| !model.mig_profiles.is_empty()) {
        let mut machine = Machine::new("test", &vec![model.clone(); 9]);
        let together = slices_of(&mut machine, false);
        let apart = slices_of(&mut machine, true);
        let size = |counters: &Value| counters["counters"].as_object().unwrap().len();
        let consumed = devices(&together[0]).iter().map(|device| size(&device["consumesCounters"][0]));
        assert!(
            consumed.sum::<usize>() <= 1024 && size(&together[0]["sharedCounters"][0]) <= 32,
            "{}",
            model.key
        );
        assert!(devices(&together[0]).len() <= 128 && apart.iter().all(|slice| devices(slice).len() <= 64));
        let sets = apart
            .iter()
            .filter_map(|slice| Some((slice["sharedCounters"].as_array()?.len(), devices(slice).len())));
        assert_eq!(sets.collect::<Vec<_>>(), [(8, 0), (1, 0)]);

        for _ in 0..4 {
            let mut gpu = machine.gpus[0].clone();
            let mut taken = Vec::new();
            let mut all = devices(&together[0]).to_vec();
            random.shuffle(&mut all);
            for device in &all {
                let mut alone = together[0].clone();
                alone["devices"] = taken.iter().copied().chain([device]).cloned().collect();
                let is_allowed = first_fit(&[alone], &taken, "mig").is_some();
                let mut numbers =
                    device["name"].as_str().unwrap().rsplit('-').map(|number| number.parse::<u32>().unwrap());
                let start = numbers.next().unwrap();
                let id = ProfileId(numbers.next().unwrap());
                let profile = model.mig_profiles.iter().find(|profile| profile.id == id).unwrap();
                let place = profile.placements.iter().find(|place| place.start == start).copied();
                assert_eq!(
                    is_allowed,
                    gpu.create_instance(id, place).is_ok(),
                    "{} on the {}",
                    device["name"],
                    model.key
                );
                if is_allowed {
                    taken.push(device);
                }
            }
        }
    }
}

/// Requests come one at a time, each stays for a few more, and one that does not fit at once is refused.
/// Returns how many of the requests for 3 or 4 compute slices were refused, in per cent.
fn refused_percent(slices: &[Value], stay: usize) -> usize {
    const KINDS: [&str; 10] = [
        "1g.10gb", "1g.10gb", "1g.10gb", "1g.10gb", "1g.10gb", "1g.10gb", "2g.20gb", "2g.20gb", "3g.40gb",
        "4g.40gb",
    ];
    let mut random = Rng::with_seed(1);
    let mut live = Vec::new();
    let mut large = 0;
    let mut refused = 0;
    for now in 0..3000 {
        let kind = KINDS[random.usize(..KINDS.len())];
        let end = now + random.usize(1..=2 * stay);
        live.retain(|(end, _)| *end > now);
        let found = first_fit(slices, &live.iter().map(|(_, device)| *device).collect::<Vec<_>>(), kind);
        if let Some(device) = found {
            live.push((end, device));
        }
        if kind.ends_with("40gb") {
            large += 1;
            refused += usize::from(found.is_none());
        }
    }
    100 * refused / large
}

#[test]
fn our_order_refuses_fewer_large_requests_than_the_order_of_names() {
    let ours = slices_of(&mut Machine::new("test", &parse_spec("h100-sxm-80gb:9").unwrap()), false);
    let mut by_name = ours.clone();
    for slice in &mut by_name {
        slice["devices"].as_array_mut().unwrap().sort_by_key(|device| device["name"].to_string());
    }
    let both = |gpus: usize, stay| [&by_name, &ours].map(|slices| refused_percent(&slices[..gpus], stay));
    // `docs/reference/mig-on-demand.md` shows these.
    assert_eq!([both(1, 2), both(2, 5)], [[45, 30], [36, 26]]);
}
