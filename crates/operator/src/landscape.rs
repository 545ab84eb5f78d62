//! What the operands of NVIDIA's images depend on in the cluster, in a few figures however many nodes it has.

use std::collections::{BTreeMap, BTreeSet};

use gpuwright_api::DRIVER_LABEL;
use serde_json::Value;

use crate::kinds::Kind;
use crate::operands::{OPERAND_LABEL, PLATFORM_ANNOTATION};
use crate::world::World;
use crate::{Platform, Runtime, Settings};

pub(crate) const TOOLKIT_LABEL: &str = "nvidia.com/gpu.deploy.container-toolkit";

#[derive(Clone, Debug, Default)]
pub struct Landscape {
    /// How many of the nodes that want a driver have each.
    pub platforms: BTreeMap<Platform, usize>,
    pub has_real_gpus: bool,
    /// Each with one of the nodes that has it and wants the toolkit.
    pub runtimes: BTreeMap<Runtime, String>,
    pub(crate) drivers: BTreeMap<String, LiveDriver>,
    /// The driver DaemonSets that a node is assigned to.
    pub(crate) assigned: BTreeSet<String>,
    /// Those that have a pod which NVIDIA's operator made.
    pub(crate) inherited: BTreeSet<String>,
    /// The handler of each RuntimeClass that is someone else's.
    pub(crate) foreign_classes: BTreeMap<String, String>,
}

/// A driver DaemonSet that exists.
#[derive(Clone, Debug, Default)]
pub(crate) struct LiveDriver {
    /// The [tag](Platform::tag) of its platform. `None` if it is NVIDIA's.
    pub platform: Option<String>,
    pub image: String,
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

pub(crate) fn driver_daemonsets(world: &World) -> impl Iterator<Item = (&String, &Value)> {
    world.all(Kind::DaemonSet).filter(|(_, daemonset)| {
        daemonset["spec"]["template"]["metadata"]["labels"]["app.kubernetes.io/component"] == "nvidia-driver"
    })
}

impl Landscape {
    pub(crate) fn of(world: &World, settings: &Settings, with_kernels: bool) -> Self {
        let mut landscape = Self::default();
        let is_real = !settings.agent.simulates_every_node();
        for (name, node) in world.nodes.iter().filter(|(_, node)| is_real && node.has_real_gpus()) {
            landscape.has_real_gpus = true;
            if let Some(runtime) = node.runtime.filter(|_| node.label(TOOLKIT_LABEL) != Some("false")) {
                landscape.runtimes.entry(runtime).or_insert_with(|| name.clone());
            }
            if node.wants_driver() {
                landscape.assigned.extend(node.label(DRIVER_LABEL).map(str::to_owned));
                Platform::of(node, with_kernels)
                    .into_iter()
                    .for_each(|it| *landscape.platforms.entry(it).or_default() += 1);
            }
        }
        let live = |(name, daemonset): (&String, &Value)| {
            let image =
                text(&daemonset["spec"]["template"]["spec"]["containers"][0]["image"]).unwrap_or_default();
            (
                name.clone(),
                LiveDriver {
                    platform: text(&daemonset["metadata"]["annotations"][PLATFORM_ANNOTATION]),
                    image,
                },
            )
        };
        let is_ours =
            |(_, object): &(&String, &Value)| !object["metadata"]["labels"][OPERAND_LABEL].is_null();
        let theirs = world.driver_pods.iter().filter(|(_, pod)| pod.revision.pod.is_none());
        let classes = world.all(Kind::RuntimeClass).filter(|class| !is_ours(class));
        Self {
            drivers: driver_daemonsets(world).map(live).collect(),
            inherited: theirs.filter_map(|(_, pod)| pod.daemonset.clone()).collect(),
            foreign_classes: classes
                .filter_map(|(name, class)| Some((name.clone(), text(&class["handler"])?)))
                .collect(),
            ..landscape
        }
    }

    /// One for the whole cluster, as in NVIDIA's operator: containerd wins.
    pub(crate) fn runtime(&self) -> Runtime {
        self.runtimes.keys().next().copied().unwrap_or_default()
    }
}
