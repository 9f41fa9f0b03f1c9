//! Serializes one run's writes to the same key.
//!
//! `If-Match` cannot order two writes if either has the same content as the existing object, because the ETag then does
//! not change. Each output therefore waits for the previous output with the same key. Outputs with the same member
//! identity are created on the same thread, so the previous output has already received all of its bytes, and the wait
//! cannot deadlock.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::provenance::{Fingerprint, OutputRank};

/// The last output in flight for each key.
#[derive(Clone, Default)]
pub(crate) struct KeyQueue(Arc<Mutex<HashMap<String, Arc<QueueEntry>>>>);

struct QueueEntry {
    member: Fingerprint,
    rank: OutputRank,
    finished: CancellationToken,
    /// A later output with the same member identity is completely buffered, and will replace this entry's output.
    is_superseded: AtomicBool,
}

/// The result of [`KeyWritePermit::wait_for_earlier_writes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyWaitOutcome {
    Write,
    /// A later member with the same name will overwrite the key, so this output need not be written.
    Superseded,
    /// A different member is writing the key on another thread, and waiting for that thread could deadlock.
    KeyBusy,
}

/// An output's position in the queue of its key. Dropping the permit unblocks the next output.
pub(crate) struct KeyWritePermit {
    queue: KeyQueue,
    key: String,
    /// This output's queue entry, or `None` if a different member is writing the key.
    entry: Option<Arc<QueueEntry>>,
    previous_entry: Option<Arc<QueueEntry>>,
}

impl KeyQueue {
    pub fn enqueue_output(&self, key: &str, member: Fingerprint, rank: OutputRank) -> KeyWritePermit {
        let mut entries = self.0.lock();
        let mut permit = KeyWritePermit { queue: self.clone(), key: key.into(), entry: None, previous_entry: None };
        if entries.get(key).is_none_or(|previous| previous.member == member) {
            let entry = Arc::new(QueueEntry {
                member,
                rank,
                finished: CancellationToken::new(),
                is_superseded: AtomicBool::new(false),
            });
            permit.previous_entry = entries.insert(key.into(), Arc::clone(&entry));
            permit.entry = Some(entry);
        }
        permit
    }
}

impl KeyWritePermit {
    /// Returns whether an earlier output with the same key was in flight when this permit was created.
    pub fn has_predecessor(&self) -> bool {
        self.previous_entry.is_some()
    }

    /// `is_complete` means that all of the output's bytes are buffered and verified.
    pub async fn wait_for_earlier_writes(&self, is_complete: bool) -> KeyWaitOutcome {
        let Some(entry) = &self.entry else { return KeyWaitOutcome::KeyBusy };
        if let Some(previous_entry) = &self.previous_entry {
            // Hard links are written in the order of their targets, so the previous output may have the higher rank.
            previous_entry.is_superseded.fetch_or(is_complete && previous_entry.rank < entry.rank, Relaxed);
            previous_entry.finished.cancelled().await;
        }
        if is_complete && entry.is_superseded.load(Relaxed) {
            KeyWaitOutcome::Superseded
        } else {
            KeyWaitOutcome::Write
        }
    }
}

impl Drop for KeyWritePermit {
    fn drop(&mut self) {
        let Some(entry) = &self.entry else { return };
        let mut entries = self.queue.0.lock();
        if entries.get(&self.key).is_some_and(|last_entry| Arc::ptr_eq(last_entry, entry)) {
            // If this permit is dropped before `previous_entry` has finished, restore that entry as the tail of the
            // queue.
            match self.previous_entry.take().filter(|previous| !previous.finished.is_cancelled()) {
                Some(previous_entry) => entries.insert(self.key.clone(), previous_entry),
                None => entries.remove(&self.key),
            };
        }
        entry.finished.cancel();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn writes_to_one_key_are_serialized_and_superseded_writes_are_skipped() {
        let queue = KeyQueue::default();
        let [first, second, third] = [0, 1, 2].map(|member_index| {
            queue.enqueue_output("a", Fingerprint(1), OutputRank { member_index, output_index: 0 })
        });
        assert_eq!(first.wait_for_earlier_writes(true).now_or_never(), Some(KeyWaitOutcome::Write));
        assert_eq!(second.wait_for_earlier_writes(true).now_or_never(), None);
        assert_eq!(third.wait_for_earlier_writes(true).now_or_never(), None);
        drop(first);
        assert_eq!(second.wait_for_earlier_writes(true).now_or_never(), Some(KeyWaitOutcome::Superseded));
        drop(second);
        assert_eq!(third.wait_for_earlier_writes(true).now_or_never(), Some(KeyWaitOutcome::Write));
        drop(third);
        assert!(queue.0.lock().is_empty());
    }

    #[test]
    fn key_of_a_different_member_is_busy() {
        let queue = KeyQueue::default();
        let _first = queue.enqueue_output("a", Fingerprint(1), OutputRank::default());
        let second = queue.enqueue_output("a", Fingerprint(2), OutputRank::default());
        assert_eq!(second.wait_for_earlier_writes(true).now_or_never(), Some(KeyWaitOutcome::KeyBusy));
    }
}
