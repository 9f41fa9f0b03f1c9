//! Decides whether the run that holds a checkpoint's lease is still alive.
//!
//! The checkpoint changes only by compare-and-swap, so a run whose lease was wrongly considered expired detects that at
//! its next save, and restarts.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use rustix::process::{Pid, test_kill_process};

use super::format_v1::Lease;
use crate::provenance::Fingerprint;

/// How often the owner of a lease saves its checkpoint.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(4);
/// The time without a save after which a lease expires. It allows for a heartbeat that stalls twice.
const LEASE_TIMEOUT: Duration = Duration::from_secs(20);
/// S3 rejects requests from a clock that differs from its own by more than this.
pub(crate) const MAX_CLOCK_SKEW: Duration = Duration::from_secs(15 * 60);

/// A hash of the boot ID and PID namespace. Processes with equal values can check each other's PIDs.
static MACHINE_ID: LazyLock<Option<Fingerprint>> = LazyLock::new(|| {
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let pid_namespace = std::fs::read_link("/proc/self/ns/pid").ok()?;
    Some(Fingerprint::from_text(&format!("{boot_id}{}", pid_namespace.display())))
});

impl Lease {
    pub fn new(owner: Fingerprint, sequence_number: u64) -> Self {
        Self { owner, sequence_number, machine: *MACHINE_ID, process_id: std::process::id() }
    }

    /// Returns whether the lease has expired. `save_time` is the checkpoint's modification time, by the store's clock.
    /// `unchanged_duration` is the time since this process last observed a save.
    pub fn is_expired(&self, save_time: Option<SystemTime>, unchanged_duration: Duration) -> bool {
        let age = save_time.and_then(|time| time.elapsed().ok()).unwrap_or_default();
        unchanged_duration >= LEASE_TIMEOUT
            || (age >= LEASE_TIMEOUT && unchanged_duration >= HEARTBEAT_INTERVAL * 3 / 2)
            || age >= LEASE_TIMEOUT + MAX_CLOCK_SKEW
            || self.has_local_owner_exited()
    }

    fn has_local_owner_exited(&self) -> bool {
        let is_local = self.machine.is_some() && self.machine == *MACHINE_ID;
        let pid = i32::try_from(self.process_id).ok().and_then(Pid::from_raw);
        is_local && pid.is_some_and(|pid| test_kill_process(pid) == Err(rustix::io::Errno::SRCH))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lease_expires_after_missed_heartbeats_and_not_from_clock_skew() {
        let lease = Lease::new(Fingerprint(1), 0);
        let cases = [(1, 19, false), (1, 20, true), (300, 5, false), (300, 6, true), (3600, 0, true)];
        for (age_seconds, unchanged_seconds, expected) in cases {
            let save_time = SystemTime::now() - Duration::from_secs(age_seconds);
            assert_eq!(lease.is_expired(Some(save_time), Duration::from_secs(unchanged_seconds)), expected);
        }
    }
}
