//! A bounded queue in front of stdout or stderr, with a thread that performs the blocking writes.
//!
//! A producer waits while the queue is full, so a slow reader applies backpressure and no output is dropped. After
//! [`OutputQueue::begin_stop`] no producer waits, so the job can save its checkpoint even if the reader is blocked.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// A producer waits while this many bytes are queued.
const CAPACITY: usize = 64 << 10;
/// The writer waits this long for more lines, unless [`BATCH_LEN`] bytes are queued or a flush has begun. Otherwise
/// each line would require a thread wake-up and a system call.
const BATCH_DELAY: Duration = Duration::from_millis(10);
const BATCH_LEN: usize = CAPACITY / 2;
/// After a stop, lines are discarded while this many bytes are queued.
const CAPACITY_AFTER_STOP: usize = 4 << 20;
/// `PIPE_BUF` on Linux. A write of this size is atomic, so the lines of stdout and stderr do not interleave in a shared
/// pipe. Small writes also show whether a slow reader is making progress.
const MAX_WRITE_LEN: usize = 4096;
/// After a stop, a flush is abandoned when three timeouts have all expired: `STOP_TIMEOUT` since the stop,
/// `STALL_TIMEOUT` since the last completed write, and `MIN_FLUSH_TIMEOUT` since the start of the flush.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_FLUSH_TIMEOUT: Duration = Duration::from_millis(100);

/// The result of a flush.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum FlushOutcome {
    Complete,
    /// The reader closed the pipe, as `head` does.
    PipeClosed,
    /// Some output was discarded after a stop, because the reader was blocked.
    Discarded,
}

pub(super) struct OutputQueue {
    state: Mutex<QueueState>,
    /// Notified when the first bytes are queued, when a batch is complete, and when a flush begins.
    queued: Condvar,
    /// Notified when the queue has been emptied, a write has ended, or a stop has begun.
    drained: Condvar,
}

struct QueueState {
    pending: Vec<u8>,
    is_writing: bool,
    is_flushing: bool,
    /// The error of the first failed write. Later output is dropped.
    error: Option<Arc<io::Error>>,
    stop_time: Option<Instant>,
    last_write_time: Instant,
    has_discarded: bool,
    is_abandoned: bool,
}

impl OutputQueue {
    /// Starts the thread that passes the queued bytes to `write_chunk`. It runs until the process exits.
    pub fn start(write_chunk: impl FnMut(&[u8]) -> io::Result<()> + Send + 'static) -> Arc<Self> {
        let state = QueueState {
            pending: Vec::new(),
            is_writing: false,
            is_flushing: false,
            error: None,
            stop_time: None,
            last_write_time: Instant::now(),
            has_discarded: false,
            is_abandoned: false,
        };
        let queue = Arc::new(Self { state: Mutex::new(state), queued: Condvar::new(), drained: Condvar::new() });
        let writer_queue = Arc::clone(&queue);
        std::thread::spawn(move || writer_queue.run_writer(write_chunk));
        queue
    }

    /// Queues `lines`, which end in a newline. Returns false if an earlier write has failed.
    pub fn push(&self, lines: &[u8]) -> bool {
        let mut state = self.state.lock();
        self.drained.wait_while(&mut state, |state| state.pending.len() >= CAPACITY && state.stop_time.is_none());
        if state.error.is_some() {
            return false;
        }
        if state.pending.len() >= CAPACITY_AFTER_STOP {
            state.has_discarded = true;
        } else {
            let was_empty = state.pending.is_empty();
            state.pending.extend_from_slice(lines);
            if was_empty || state.pending.len() >= BATCH_LEN {
                self.queued.notify_one();
            }
        }
        true
    }

    /// Unblocks the waiting producers, and starts the timeout of [`Self::flush`].
    pub fn begin_stop(&self) {
        self.state.lock().stop_time.get_or_insert_with(Instant::now);
        self.drained.notify_all();
    }

    /// Waits until the queued bytes are written. After a stop, it waits only while the reader makes progress.
    pub fn flush(&self) -> Result<FlushOutcome, Arc<io::Error>> {
        let start_time = Instant::now();
        let mut state = self.state.lock();
        state.is_flushing = true;
        self.queued.notify_one();
        while (state.is_writing || !state.pending.is_empty()) && !state.is_abandoned {
            let Some(stop_time) = state.stop_time else {
                self.drained.wait(&mut state);
                continue;
            };
            let deadline = (stop_time + STOP_TIMEOUT)
                .max(state.last_write_time + STALL_TIMEOUT)
                .max(start_time + MIN_FLUSH_TIMEOUT);
            state.is_abandoned = Instant::now() >= deadline;
            self.drained.wait_until(&mut state, deadline);
        }
        state.is_flushing = false;
        match &state.error {
            Some(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(FlushOutcome::PipeClosed),
            Some(error) => Err(Arc::clone(error)),
            None if state.has_discarded || state.is_abandoned => Ok(FlushOutcome::Discarded),
            None => Ok(FlushOutcome::Complete),
        }
    }

    fn run_writer(&self, mut write_chunk: impl FnMut(&[u8]) -> io::Result<()>) {
        let mut batch = Vec::new();
        loop {
            self.take_pending(&mut batch);
            let result = split_chunks(&batch).try_for_each(|chunk| {
                write_chunk(chunk)?;
                self.state.lock().last_write_time = Instant::now();
                Ok(())
            });
            batch.clear();
            let mut state = self.state.lock();
            state.is_writing = false;
            if let Err(error) = result {
                state.error = Some(Arc::new(error));
                state.pending.clear();
            }
            self.drained.notify_all();
        }
    }

    /// Waits for queued bytes, and swaps them with the empty `batch`.
    fn take_pending(&self, batch: &mut Vec<u8>) {
        let mut state = self.state.lock();
        self.queued.wait_while(&mut state, |state| state.pending.is_empty());
        self.queued.wait_while_for(
            &mut state,
            |state| state.pending.len() < BATCH_LEN && !state.is_flushing,
            BATCH_DELAY,
        );
        std::mem::swap(&mut state.pending, batch);
        state.is_writing = true;
        self.drained.notify_all();
    }
}

/// Splits `bytes` into chunks of at most [`MAX_WRITE_LEN`] bytes. A chunk ends at a newline unless its line is longer
/// than that limit.
fn split_chunks(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let window = &bytes[..bytes.len().min(MAX_WRITE_LEN)];
        let chunk_len = window.iter().rposition(|byte| *byte == b'\n').map_or(window.len(), |index| index + 1);
        bytes.split_off(..chunk_len).filter(|chunk| !chunk.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn slow_reader_receives_every_line_in_order() {
        let (sender, receiver) = mpsc::sync_channel(0);
        let queue = OutputQueue::start(move |chunk| sender.send(chunk.to_vec()).map_err(io::Error::other));
        let lines: Vec<_> = (0..50_000).map(|index| format!("{index}\n")).collect();
        let expected = lines.concat().into_bytes();
        let producer = std::thread::spawn(move || {
            assert!(lines.iter().all(|line| queue.push(line.as_bytes())));
            queue.flush().unwrap()
        });
        let mut actual = Vec::new();
        while actual.len() < expected.len() {
            let chunk = receiver.recv().unwrap();
            assert!(chunk.len() <= MAX_WRITE_LEN && chunk.ends_with(b"\n"));
            actual.extend(chunk);
        }
        assert!(actual == expected);
        assert_eq!(producer.join().unwrap(), FlushOutcome::Complete);
    }

    #[test]
    fn blocked_reader_after_a_stop_neither_blocks_producers_nor_grows_the_queue() {
        let (sender, _receiver) = mpsc::sync_channel(0);
        let queue = OutputQueue::start(move |_| sender.send(()).map_err(io::Error::other));
        queue.begin_stop();
        let line = [b'\n'; 1 << 10];
        assert!((0..20_000).all(|_| queue.push(&line)));
        assert!(queue.state.lock().pending.len() < CAPACITY_AFTER_STOP + line.len());
        assert_eq!(queue.flush().unwrap(), FlushOutcome::Discarded);
    }
}
