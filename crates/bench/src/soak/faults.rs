//! The faults of the soak. Each is undone as an administrator would undo it.

use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use gpuwright_agent::NodeView;
use gpuwright_model::GpuIndex;
use gpuwright_sim::{Effect, Fault, Operation, Xid};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Run, simulator};

/// Puts the agent's state on a small disk of its own. The simulated machine is hardware, and stays off that disk.
pub const MOUNT_STATE_DISK: &str = "set -e
    mkdir -p /machine /var/lib/gpuwright
    mount -t tmpfs -o size=256k tmpfs /var/lib/gpuwright
    mount --mkdir --bind /machine /var/lib/gpuwright/sim";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Process {
    Agent,
    Kubelet,
}

fn has_fault(node: &NodeView) -> bool {
    node.health.as_ref().is_some_and(|health| !health.ok)
}

impl Run<'_> {
    /// Kills the agent or restarts the kubelet, and waits until the agent is registered again.
    pub async fn interrupt(&self, node: u32, process: Process) -> Result<()> {
        let start = Instant::now();
        let own = format!("-l app=gpuwright-agent --field-selector spec.nodeName=node-{node}");
        if process == Process::Agent {
            self.count("agents killed", node);
            self.cluster.on_nth_node(node, "pkill -KILL -f '^/usr/bin/gpuwright agent'").await?;
            // Or the kubelet would wait up to five minutes before it starts the next.
            self.kubectl(&format!("-n gpuwright delete pods {own}")).await?;
        } else {
            self.count("kubelet restarts", node);
            self.cluster.restart_nth_kubelet(node).await?;
            self.kubectl(&format!("get --raw /api/v1/nodes/node-{node}/proxy/healthz")).await?;
        }
        let pod = self
            .kubectl(&format!("-n gpuwright get pods {own} -o jsonpath={{.items[0].metadata.name}}"))
            .await?;
        self.kubectl(&format!("get --raw /api/v1/namespaces/gpuwright/pods/{pod}:9402/proxy/readyz")).await?;
        self.downtimes.borrow_mut().push((node, start..=Instant::now()));
        Ok(())
    }

    /// Raises an Xid that needs a reset. The agent heals a GPU once in an hour, and after that a person has to ask.
    pub async fn raise_xid(&self, node: u32, gpu: GpuIndex) -> Result<()> {
        let start = Instant::now();
        let recovery_action = || {
            let machine = simulator(self.cluster, node)?.snapshot()?;
            anyhow::Ok(machine.gpus[gpu.0 as usize].recovery_action)
        };
        let is_first = self.gpus_with_xid.borrow_mut().insert((node, gpu));
        self.count(if is_first { "Xids to heal" } else { "Xids to reset by request" }, node);
        simulator(self.cluster, node)?
            .with(|machine| machine.raise_xid(Xid { gpu, code: 48, instance: None }))?;
        if !is_first {
            self.expect(node, "the fault", has_fault).await;
            self.patch(node, json!({"annotations": {format!("gpuwright.dev/reset.{gpu}"): "evict"}})).await?;
        }
        // A pod that is bound before the agent can know of the fault cannot be saved.
        self.downtimes.borrow_mut().push((node, start..=start + Duration::from_secs(1)));
        let is_reset =
            |view: &NodeView| !has_fault(view) && recovery_action().is_ok_and(|action| action == 0);
        self.expect(node, "the reset", is_reset).await;
        Ok(())
    }

    /// Makes a GPU's reads hang until the Node has said so.
    pub async fn hang_gpu(&self, node: u32, gpu: GpuIndex) -> Result<()> {
        self.count("hung GPUs", node);
        let simulator = simulator(self.cluster, node)?;
        let hang = Fault { gpu: Some(gpu), ..Fault::on(Operation::Read, Effect::Hang) };
        simulator.with(|machine| machine.faults.push(hang))?;
        self.expect(node, "the hung GPU", has_fault).await;
        Ok(simulator.with(|machine| machine.faults.clear())?)
    }

    pub async fn fill_disk(&self, node: u32) -> Result<()> {
        self.count("full disks", node);
        self.cluster.on_nth_node(node, "! cat /dev/zero >/var/lib/gpuwright/filler").await.map(drop)
    }

    pub async fn free_disk_after(&self, node: u32, time: Duration) -> Result<()> {
        sleep(time).await;
        self.cluster.on_nth_node(node, "rm /var/lib/gpuwright/filler").await.map(drop)
    }

    pub async fn disturb_api_server(&self, mut random: Rng) -> Result<()> {
        loop {
            let next = Instant::now() + Duration::from_secs(random.u64(100..260));
            if next > self.end {
                return Ok(());
            }
            tokio::time::sleep_until(next).await;
            self.count("API server restarts", "all");
            self.cluster.restart_api_server().await?;
        }
    }
}
