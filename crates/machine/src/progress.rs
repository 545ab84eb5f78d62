//! Shows from outside that a job's call to the driver hangs, long before the job ends.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::time::Instant;

use crate::scanner::no_answer;
use crate::{Call, DriverError, HUNG_CALL};

#[derive(Default)]
pub struct Progress(Mutex<Option<Unanswered>>);

struct Unanswered {
    /// `None` for a read.
    call: Option<Call>,
    /// When the call counts as hung. `None` for a call that may take until its deadline.
    hung_at: Option<Instant>,
}

impl Progress {
    /// Says which call hangs, if one does.
    pub fn hung_call(&self) -> Option<String> {
        let unanswered = self.unanswered();
        let Unanswered { call, hung_at } = unanswered.as_ref()?;
        let doing = call.map_or(crate::READING.to_owned(), |call| call.to_string());
        (Instant::now() >= (*hung_at)?).then(|| no_answer(&doing))
    }

    /// Runs `call`, or with `None` a read. A change that has reached its deadline counts as hung until the driver
    /// answers another change.
    pub(crate) async fn watch<T>(
        &self,
        call: Option<Call>,
        answer: impl Future<Output = Result<T, DriverError>>,
    ) -> Result<T, DriverError> {
        let may_reset_gpu = matches!(call, Some(Call::SetMode(_) | Call::Reset));
        let hung_at = (!may_reset_gpu).then(|| Instant::now() + HUNG_CALL);
        self.unanswered().get_or_insert(Unanswered { call, hung_at });
        let answer = answer.await;
        let mut unanswered = self.unanswered();
        if matches!(answer, Err(DriverError::TimedOut { .. })) {
            *unanswered = Some(Unanswered { call, hung_at: Some(Instant::now()) });
        } else {
            unanswered.take_if(|earlier| call.is_some() || earlier.call.is_none());
        }
        answer
    }

    fn unanswered(&self) -> MutexGuard<'_, Option<Unanswered>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
