//! Writes the nodes' labels, several nodes at a time. Trouble with one holds up no other.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use kube::Client;
use tokio::sync::Notify;

use crate::kinds::{Kind, is_overtaken, json_patch};
use crate::node::RawNode;
use crate::policy::LabelPolicy;
use crate::world::World;
use crate::{AgentPod, Node, labels};

const AT_ONCE: usize = 16;

#[derive(Default)]
pub(crate) struct Labeller {
    queue: RefCell<Queue>,
    stirred: Notify,
}

#[derive(Default)]
struct Queue {
    /// `None` while no label may be written.
    policy: Option<LabelPolicy>,
    due: BTreeSet<String>,
    writing: BTreeSet<String>,
    /// `None` for a node that had changed under the write.
    failed: BTreeMap<String, Option<String>>,
}

impl Labeller {
    pub fn follow(&self, policy: Option<LabelPolicy>, world: &World) {
        let mut queue = self.queue.borrow_mut();
        if queue.policy != policy {
            queue.due =
                world.nodes.iter().filter(|_| policy.is_some()).map(|(name, _)| name.clone()).collect();
            (queue.policy, queue.failed) = (policy, BTreeMap::new());
            self.stirred.notify_waiters();
        }
    }

    pub fn look_at(&self, node: String) {
        let mut queue = self.queue.borrow_mut();
        if queue.policy.is_some() {
            queue.due.insert(node);
            self.stirred.notify_waiters();
        }
    }

    pub fn retry(&self) {
        let failed: Vec<_> = self.queue.borrow().failed.keys().cloned().collect();
        failed.into_iter().for_each(|node| self.look_at(node));
    }

    pub fn is_busy(&self) -> bool {
        let queue = self.queue.borrow();
        queue.due.len() + queue.writing.len() > 0
    }

    pub fn failures(&self) -> Vec<String> {
        self.queue.borrow().failed.values().flatten().cloned().collect()
    }

    fn next(&self, world: &World) -> Option<(String, Vec<serde_json::Value>)> {
        let Queue { policy, due, writing, failed } = &mut *self.queue.borrow_mut();
        loop {
            let name = due.extract_if(.., |name| !writing.contains(name)).next()?;
            let changes = world
                .nodes
                .get(&name)
                .zip(policy.as_ref())
                .map(|(node, policy)| (node, labels::changes(policy, node)));
            match changes.filter(|(_, changes)| !changes.is_empty()) {
                Some((node, changes)) => {
                    return writing.insert(name.clone()).then(|| (name, labels::patch(node, &changes)));
                }
                None => drop(failed.remove(&name)),
            }
        }
    }

    /// Never ends. `news` is told whenever the work has run out.
    pub async fn run(&self, client: &Client, agent: &AgentPod, world: &RefCell<World>, news: &Notify) {
        let nodes = Kind::Node.api::<RawNode>(client, "");
        let work = async || {
            loop {
                let next = self.next(&world.borrow());
                let Some((name, patch)) = next else {
                    news.notify_one();
                    self.stirred.notified().await;
                    continue;
                };
                let outcome = json_patch(&nodes, &name, &format!("Labelling node {name}"), patch).await;
                let (mut queue, mut world) = (self.queue.borrow_mut(), world.borrow_mut());
                queue.writing.remove(&name);
                match outcome {
                    // The watch may have seen it deleted meanwhile.
                    Ok(node) if world.nodes.get(&name).is_some() => {
                        world.nodes.put(node, |node| Node::new(node, agent));
                        queue.due.insert(name);
                    }
                    Ok(_) => {}
                    Err(error) => {
                        drop(queue.failed.insert(name, (!is_overtaken(&error)).then_some(error.message)))
                    }
                }
            }
        };
        futures::future::join_all((0..AT_ONCE).map(|_| work())).await;
    }
}
