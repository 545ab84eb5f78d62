//! Brings the clients back once no job needs them away. It runs beside the loop, since a unit may take minutes.

use std::sync::Arc;
use std::time::Duration;

use gpuwright_api::Reason;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::clients::Clients;
use crate::report::Finding;

const RETRY_PAUSE: Duration = Duration::from_secs(10);

pub(crate) struct Comeback {
    clients: Arc<Clients>,
    task: JoinSet<Result<(), String>>,
    failure: Option<(String, Instant)>,
}

impl Comeback {
    pub fn new(clients: Arc<Clients>) -> Self {
        Self { clients, task: JoinSet::new(), failure: None }
    }

    /// No job may start meanwhile, or its clients would return under it.
    pub fn is_running(&self) -> bool {
        !self.task.is_empty()
    }

    /// Starts if there is anything to do and the hardware is `idle`, and says what is outstanding.
    pub fn advance(&mut self, idle: bool) -> Option<Finding> {
        if !self.is_running() && !self.clients.any_away() {
            self.failure = None;
            return None;
        }
        if idle
            && !self.is_running()
            && self.failure.as_ref().is_none_or(|(_, at)| at.elapsed() >= RETRY_PAUSE)
        {
            let clients = self.clients.clone();
            self.task.spawn(async move { clients.bring_back().await.map_err(|error| error.text) });
        }
        match &self.failure {
            Some((text, _)) => Some(Finding::new(Reason::ClientsFailed, text)),
            None => idle.then(|| Finding::new(Reason::Changing, "The GPUs' clients are being started again")),
        }
    }

    /// Completes when an attempt ends. Safe to cancel.
    pub async fn ended(&mut self) {
        let Some(outcome) = self.task.join_next().await else { return std::future::pending().await };
        let outcome = outcome.unwrap_or_else(|error| Err(error.to_string()));
        self.failure =
            outcome.inspect_err(|text| tracing::warn!("{text}")).err().map(|text| (text, Instant::now()));
    }
}
