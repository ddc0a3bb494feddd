//! What requests and phases share: the node, its units, and the batch prober.

use super::env::Env;
use super::health::BatchProber;
use super::table::UnitTable;
use std::sync::Arc;

pub struct Supervisor {
    env: Arc<Env>,
    units: Arc<UnitTable>,
    batch_prober: Arc<BatchProber>,
}

impl Supervisor {
    pub(super) fn new(env: Env) -> Arc<Self> {
        let env = Arc::new(env);
        let units = UnitTable::new(&env);
        let batch_prober = BatchProber::start(&env, &units);
        Arc::new(Self { env, units, batch_prober })
    }

    pub fn env(&self) -> &Env {
        &self.env
    }

    pub fn units(&self) -> &Arc<UnitTable> {
        &self.units
    }

    pub(super) fn batch_prober(&self) -> &BatchProber {
        &self.batch_prober
    }
}
