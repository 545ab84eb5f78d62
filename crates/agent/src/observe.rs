//! `--observe`: says what the agent would do, and does none of it.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::time::Duration;

use gpuwright_model::{Holds, Inventory, MigDevice, Verdict, join};

use crate::decide::{Situation, Wish, decide};
use crate::holders::Survey;
use crate::offering::{Circumstances, Offering};
use crate::saved::Saved;
use crate::{Duty, NodeView, PluginChoices, Seams, Settings};

const PERIOD: Duration = Duration::from_secs(5);

/// Calls `show` with an account of the node, and again whenever that changes. It only ever reads.
pub async fn observe(mut seams: Seams, settings: Settings, mut show: impl FnMut(&str)) {
    let (mut node, mut survey, mut shown) = (seams.cluster.node(), Survey::default(), String::new());
    loop {
        let known = node.borrow_and_update().clone().zip(seams.configs.borrow_and_update().clone());
        let plugin_configs = seams.plugin_configs.borrow_and_update().clone();
        if let Some((node, configs)) = known.filter(|_| plugin_configs.is_some()) {
            if let Duty::Agent(kubelet) = &seams.duty {
                survey.take(kubelet.as_ref()).await;
            }
            let account = match seams.gpus.inventory().await {
                Err(error) => format!("{error}\n"),
                Ok(inventory) => {
                    let mut holds = Holds::of_processes(&inventory.gpus);
                    survey.add_to(&mut holds, &seams.cluster.pods().borrow());
                    let wish = node
                        .config()
                        .map_or(Wish::Unlabelled, |name| Wish::Config { name, configs: &configs });
                    let blind = survey
                        .blind
                        .iter()
                        .map(|error| format!("Pods that hold devices are unknown: {error}\n"));
                    account((&node, &plugin_configs), wish, &inventory, &holds, &settings).unwrap_or_default()
                        + &blind.collect::<String>()
                }
            };
            if account != shown {
                show(&account);
                shown = account;
            }
        }
        tokio::select! {
            Ok(()) = node.changed() => {}
            Ok(()) = seams.configs.changed() => {}
            Ok(()) = seams.plugin_configs.changed() => {}
            () = tokio::time::sleep(PERIOD) => {}
        }
    }
}

fn account(
    (node, plugin_configs): (&NodeView, &PluginChoices),
    wish: Wish,
    inventory: &Inventory,
    holds: &Holds,
    settings: &Settings,
) -> Result<String, std::fmt::Error> {
    let decision = decide(&Situation {
        wish,
        apply_edits: true,
        inventory,
        counted: inventory,
        holds,
        saved: &Saved::default(),
        boot_id: "",
    });
    let mut text = format!("MIG config: {}\n", node.config().unwrap_or("none selected"));
    let layout = |devices: &[MigDevice]| {
        devices.iter().map(|device| device.profile.clone()).collect::<gpuwright_model::Layout>()
    };
    for gpu in &decision.plan.gpus {
        match gpu.verdict.change() {
            Some(change) => writeln!(
                text,
                "GPU {}: would have MIG {}, keep {}, destroy {} and create {}",
                gpu.index,
                change.mode,
                layout(&change.keep),
                layout(&change.destroy),
                if change.provisional {
                    "what fits once MIG is on".to_owned()
                } else {
                    layout(&change.create).to_string()
                },
            )?,
            None if gpu.verdict == Verdict::Unchanged => {
                writeln!(text, "GPU {}: would not change", gpu.index)?
            }
            None => {}
        }
        if let Verdict::Blocked(_, blockers) = &gpu.verdict {
            writeln!(text, "GPU {}: would first wait for {}", gpu.index, join(blockers))?;
        }
    }
    let circumstances = Circumstances {
        settings,
        wish: Some((node, plugin_configs)),
        last_good: None,
        inventory,
        plan: &decision.plan,
    };
    let Offering { settings, finding, notes, .. } = circumstances.choose(|_| Ok(()));
    let mismatch = gpuwright_planner::offer(inventory, &decision.plan, &settings.scheme(), holds).mismatch;
    let failures = decision.findings.iter().chain(&finding).map(|finding| finding.text.clone());
    for failure in failures
        .chain(inventory.unreadable.iter().map(ToString::to_string))
        .chain(mismatch.map(|m| m.to_string()))
    {
        writeln!(text, "Would fail: {failure}")?;
    }
    decision.notes.iter().chain(&notes).try_for_each(|note| writeln!(text, "{note}"))?;

    let ours = gpuwright_planner::resources_after(inventory, &decision.plan, &settings.scheme());
    for name in ours.keys().chain(node.allocatable.keys()).collect::<BTreeSet<_>>() {
        match (
            ours.get(name).map_or(0, |count| *count as usize),
            node.allocatable.get(name).copied().unwrap_or(0),
        ) {
            (0, 0) => {}
            (would, has) if would == has => writeln!(text, "{name}: would offer {would}, as the Node does")?,
            (would, has) => writeln!(text, "{name}: would offer {would}, but the Node has {has}")?,
        }
    }
    Ok(text)
}
