//! Worker threads for blocking, CPU-bound jobs.
//!
//! There is one job queue and one worker loop, with three entry points:
//!
//! | Entry point | Threads | Results |
//! |-|-|-|
//! | [`OrderedWorkerPool`] | owned, so the pool can be a field of a `Read` | in submission order |
//! | [`map_ordered`] | scoped, so jobs can borrow from the stack | in submission order |
//! | [`try_for_each_parallel`] | scoped, and added as permits become available | only the first error |
//!
//! Invariants:
//! - Jobs start in submission order, so a job may wait for an earlier job.
//! - A panic in a job becomes an [`ErrorKind::Internal`] error.
//! - No worker thread outlives the pool or the function call that spawned it.

use std::any::Any;
use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex};

use s3unpack_core::{Error, ErrorKind, Result};

/// Runs `operation`, and converts a panic into an [`ErrorKind::Internal`] error that contains the panic message.
pub fn catch_panic<T>(operation: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(operation)).unwrap_or_else(|payload| {
        let message = get_panic_message(&*payload);
        Err(Error::new(ErrorKind::Internal, format!("internal error: thread panicked: {message}")))
    })
}

fn get_panic_message(payload: &(dyn Any + Send)) -> &str {
    let formatted_message = payload.downcast_ref::<String>().map(String::as_str);
    formatted_message.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("the panic payload is not a string")
}

/// Runs jobs of type `J` on its own threads, and returns their results of type `R` in submission order. Each thread
/// reuses one state of type `S` for all of its jobs.
///
/// The queue is unbounded: the owner limits [`pending_count`](Self::pending_count) to the number of jobs that it has
/// reserved memory for. Dropping the pool discards the jobs that have not started and waits for the others, so the
/// pool must be dropped before that reservation.
pub struct OrderedWorkerPool<J, R, S = ()> {
    thread_name: &'static str,
    max_thread_count: usize,
    process_job: fn(&mut S, J) -> R,
    jobs: OrderedJobs<J, R>,
    threads: Vec<JoinHandle<()>>,
}

impl<J: Send + 'static, R: Send + 'static, S: Default + 'static> OrderedWorkerPool<J, R, S> {
    /// Creates a pool with no threads. It spawns one thread per pending job, up to `max_thread_count` (at least 1).
    pub fn new(thread_name: &'static str, max_thread_count: usize, process_job: fn(&mut S, J) -> R) -> Self {
        let max_thread_count = max_thread_count.max(1);
        Self { thread_name, max_thread_count, process_job, jobs: OrderedJobs::new(), threads: Vec::new() }
    }

    /// Returns the number of submitted jobs whose results have not been taken.
    pub fn pending_count(&self) -> usize {
        self.jobs.result_receivers.len()
    }

    /// Queues `job`. Fails only if the operating system cannot spawn the first thread.
    pub fn submit(&mut self, job: J) -> Result<()> {
        if self.threads.len() < self.max_thread_count.min(self.pending_count() + 1) {
            match self.spawn_worker() {
                Ok(thread) => self.threads.push(thread),
                Err(error) if self.threads.is_empty() => return Err(to_spawn_error(self.thread_name, error)),
                Err(_) => self.max_thread_count = self.threads.len(),
            }
        }
        self.jobs.submit(job)
    }

    /// Waits for the result of the oldest pending job. Returns `None` if no job is pending.
    ///
    /// An error means that the job panicked. Its thread's state may then be inconsistent, so drop the pool.
    pub fn next_result(&mut self) -> Result<Option<R>> {
        self.jobs.next_result()
    }

    fn spawn_worker(&self) -> io::Result<JoinHandle<()>> {
        let queue = Arc::clone(&self.jobs.queue);
        let process_job = self.process_job;
        thread::Builder::new().name(self.thread_name.into()).spawn(move || {
            let mut state = S::default();
            queue.run_worker(|job| Ok(process_job(&mut state, job)));
        })
    }
}

impl<J, R, S> Drop for OrderedWorkerPool<J, R, S> {
    fn drop(&mut self) {
        self.jobs.queue.cancel();
        for thread in self.threads.drain(..) {
            // `run_worker` catches the panics of jobs, so there is no error to report.
            let _ = thread.join();
        }
    }
}

/// Passes each job from `next_job` through `process_job` on `thread_count` threads, and each result to
/// `consume_result` in submission order.
///
/// `next_job` and `consume_result` run on the calling thread, as does `process_job` if `thread_count` is 0. The oldest
/// result is consumed whenever more than `max_pending_count` jobs are pending. The first error is returned once the
/// running jobs have finished; the jobs that have not started are dropped.
pub fn map_ordered<J: Send, R: Send>(
    thread_name: &str,
    thread_count: usize,
    max_pending_count: usize,
    mut next_job: impl FnMut() -> Result<Option<J>>,
    process_job: impl Fn(J) -> Result<R> + Sync,
    mut consume_result: impl FnMut(R) -> Result<()>,
) -> Result<()> {
    if thread_count == 0 {
        while let Some(job) = next_job()? {
            consume_result(catch_panic(|| process_job(job))?)?;
        }
        return Ok(());
    }
    let process_job = &process_job;
    thread::scope(|scope| {
        let mut jobs = OrderedJobs::new();
        for _ in 0..thread_count {
            let queue = Arc::clone(&jobs.queue);
            thread::Builder::new()
                .name(thread_name.into())
                .spawn_scoped(scope, move || queue.run_worker(process_job))
                .map_err(|error| to_spawn_error(thread_name, error))?;
        }
        while let Some(job) = next_job()? {
            jobs.submit(job)?;
            if jobs.result_receivers.len() > max_pending_count
                && let Some(result) = jobs.next_result()?
            {
                consume_result(result)?;
            }
        }
        while let Some(result) = jobs.next_result()? {
            consume_result(result)?;
        }
        Ok(())
    })
}

/// Runs the jobs that `produce_jobs` submits on worker threads, and returns the first error.
///
/// `produce_jobs` runs on the calling thread. Its argument submits one job, and blocks while `queue_capacity` jobs are
/// waiting for a worker. Each submission adds a worker if `try_acquire_permit` returns a permit, which that worker
/// keeps until it exits. The first worker starts even without a permit. `create_worker` returns the function that one
/// worker applies to its jobs, which can own per-worker state.
///
/// After a job fails, the jobs that have not started are dropped and each submission returns that job's error. If
/// `produce_jobs` fails, the queued jobs still run, and a job's error takes precedence.
pub fn try_for_each_parallel<J: Send, P: Send, W: FnMut(J) -> Result<()> + Send>(
    thread_name: &str,
    queue_capacity: usize,
    mut try_acquire_permit: impl FnMut() -> Option<P>,
    mut create_worker: impl FnMut() -> W,
    produce_jobs: impl FnOnce(&mut dyn FnMut(J) -> Result<()>) -> Result<()>,
) -> Result<()> {
    let queue = &JobQueue::new(queue_capacity.max(1));
    let producer_result = thread::scope(|scope| {
        let mut has_worker = false;
        let mut submit_job = |job| {
            queue.check_error()?;
            let permit = try_acquire_permit();
            if permit.is_some() || !has_worker {
                let process_job = create_worker();
                let spawn_result = thread::Builder::new().name(thread_name.into()).spawn_scoped(scope, move || {
                    let _permit = permit;
                    queue.run_worker(process_job);
                });
                match spawn_result {
                    Err(error) if !has_worker => return Err(to_spawn_error(thread_name, error)),
                    _ => has_worker = true,
                }
            }
            queue.push(QueuedJob { job, result_sender: None })
        };
        // The scope waits for the workers, so the queue must be closed after a panic too.
        let result = catch_panic(|| produce_jobs(&mut submit_job));
        queue.close();
        result
    });
    queue.check_error().and(producer_result)
}

/// Converts a thread spawn `error` to a retryable [`ErrorKind::Store`], because the usual cause is temporary exhaustion
/// of threads or memory.
fn to_spawn_error(thread_name: &str, error: io::Error) -> Error {
    Error::new(ErrorKind::Store, format!("failed to spawn a {thread_name:?} thread: {error}")).with_source(error)
}

/// An unbounded job queue, and the pending results in submission order. Dropping it cancels the queue.
struct OrderedJobs<J, R> {
    queue: Arc<JobQueue<J, R>>,
    result_receivers: VecDeque<mpsc::Receiver<Result<R>>>,
}

impl<J, R> OrderedJobs<J, R> {
    fn new() -> Self {
        Self { queue: Arc::new(JobQueue::new(usize::MAX)), result_receivers: VecDeque::new() }
    }

    fn submit(&mut self, job: J) -> Result<()> {
        let (result_sender, result_receiver) = mpsc::sync_channel(1);
        self.result_receivers.push_back(result_receiver);
        self.queue.push(QueuedJob { job, result_sender: Some(result_sender) })
    }

    fn next_result(&mut self) -> Result<Option<R>> {
        let Some(receiver) = self.result_receivers.pop_front() else { return Ok(None) };
        receiver.recv().map_err(|error| Error::from_source(ErrorKind::Internal, error))?.map(Some)
    }
}

impl<J, R> Drop for OrderedJobs<J, R> {
    fn drop(&mut self) {
        self.queue.cancel();
    }
}

struct QueuedJob<J, R> {
    job: J,
    /// If `None`, a successful result is dropped and an error cancels the queue.
    result_sender: Option<mpsc::SyncSender<Result<R>>>,
}

/// A first-in, first-out queue with one producer and any number of workers.
struct JobQueue<J, R> {
    capacity: usize,
    state: Mutex<QueueState<J, R>>,
    job_available: Condvar,
    capacity_available: Condvar,
}

struct QueueState<J, R> {
    jobs: VecDeque<QueuedJob<J, R>>,
    /// Whether the workers exit once `jobs` is empty.
    is_closed: bool,
    /// The first error of a job that has no `result_sender`.
    first_error: Option<Error>,
}

impl<J, R> JobQueue<J, R> {
    fn new(capacity: usize) -> Self {
        let state = Mutex::new(QueueState { jobs: VecDeque::new(), is_closed: false, first_error: None });
        Self { capacity, state, job_available: Condvar::new(), capacity_available: Condvar::new() }
    }

    /// The worker loop. Returns when the queue is closed and empty.
    fn run_worker(&self, mut process_job: impl FnMut(J) -> Result<R>) {
        while let Some(QueuedJob { job, result_sender }) = self.pop() {
            let result = catch_panic(|| process_job(job));
            if let Some(sender) = result_sender {
                // Sending fails only if the owner has dropped the receiver and no longer needs the result.
                let _ = sender.send(result);
            } else if let Err(error) = result {
                self.state.lock().first_error.get_or_insert(error);
                self.cancel();
            }
        }
    }

    /// Waits until fewer than `capacity` jobs are queued, then appends `job`. Fails if `first_error` is set.
    fn push(&self, job: QueuedJob<J, R>) -> Result<()> {
        let mut state = self.state.lock();
        self.capacity_available.wait_while(&mut state, |state| state.jobs.len() >= self.capacity);
        if let Some(error) = &state.first_error {
            return Err(error.clone());
        }
        state.jobs.push_back(job);
        self.job_available.notify_one();
        Ok(())
    }

    fn pop(&self) -> Option<QueuedJob<J, R>> {
        let mut state = self.state.lock();
        self.job_available.wait_while(&mut state, |state| state.jobs.is_empty() && !state.is_closed);
        self.capacity_available.notify_one();
        state.jobs.pop_front()
    }

    fn check_error(&self) -> Result<()> {
        self.state.lock().first_error.clone().map_or(Ok(()), Err)
    }

    /// Sets `is_closed`, so that the workers exit after they have run the queued jobs.
    fn close(&self) {
        self.state.lock().is_closed = true;
        self.job_available.notify_all();
    }

    /// Closes the queue and drops the jobs that have not started, which releases the memory that they have reserved.
    fn cancel(&self) {
        // The jobs are dropped after the lock is released, because their destructors can acquire other locks.
        let _cancelled_jobs = std::mem::take(&mut self.state.lock().jobs);
        self.close();
        self.capacity_available.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    type BoxedJob = Box<dyn FnOnce() -> u8 + Send>;

    #[test]
    fn catch_panic_returns_an_internal_error_with_the_panic_message() {
        let index = std::hint::black_box(7);
        let errors = [catch_panic::<()>(|| panic!("index 7")), catch_panic(|| panic!("index {index}"))];
        for error in errors.map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::Internal);
            assert_eq!(error.to_string(), "internal error: thread panicked: index 7");
        }
    }

    #[test]
    fn pool_returns_results_in_submission_order_when_jobs_finish_out_of_order() {
        // The first job cannot finish until the second has run.
        let (sender, receiver) = mpsc::channel::<()>();
        let mut pool = OrderedWorkerPool::new("test", 8, |(): &mut (), job: BoxedJob| job());
        pool.submit(Box::new(move || receiver.recv().map_or(0, |()| 1))).unwrap();
        pool.submit(Box::new(move || sender.send(()).map_or(0, |()| 2))).unwrap();
        assert_eq!(pool.threads.len(), 2);
        assert_eq!([pool.next_result(), pool.next_result(), pool.next_result()], [Ok(Some(1)), Ok(Some(2)), Ok(None)]);
    }

    #[test]
    fn pool_returns_an_internal_error_when_a_job_panics() {
        let mut pool = OrderedWorkerPool::new("test", 1, |(): &mut (), job: u8| assert_eq!(job, 0));
        pool.submit(1).unwrap();
        pool.submit(0).unwrap();
        assert_eq!(pool.next_result().unwrap_err().kind(), ErrorKind::Internal);
        assert_eq!(pool.next_result(), Ok(Some(())));
    }

    #[test]
    fn map_ordered_consumes_results_in_order_and_limits_pending_jobs() {
        for thread_count in [0, 1, 4] {
            let mut jobs = 0..100;
            let consumed_count = AtomicUsize::new(0);
            let next_job = || {
                assert!(jobs.start - consumed_count.load(Ordering::Relaxed) <= 5);
                Ok(jobs.next())
            };
            let consume_result = |result| {
                assert_eq!(result, 2 * consumed_count.fetch_add(1, Ordering::Relaxed));
                Ok(())
            };
            map_ordered("test", thread_count, 5, next_job, |job| Ok(2 * job), consume_result).unwrap();
            assert_eq!(consumed_count.into_inner(), 100);
        }
    }

    #[test]
    fn map_ordered_stops_at_a_job_that_panics() {
        for thread_count in [0, 3] {
            let mut jobs = 0..;
            let mut results = Vec::new();
            let process_job = |job| if job == 3 { panic!("job 3") } else { Ok(job) };
            let consume_result = |result| {
                results.push(result);
                Ok(())
            };
            let result = map_ordered("test", thread_count, 5, || Ok(jobs.next()), process_job, consume_result);
            assert_eq!(result.unwrap_err().kind(), ErrorKind::Internal);
            assert_eq!(results, [0, 1, 2]);
        }
    }

    #[test]
    fn try_for_each_parallel_adds_a_worker_for_each_permit() {
        // The first worker has no permit. The jobs finish only if all three run concurrently.
        let mut permits = [None, Some(()), Some(())].into_iter();
        let barrier = Barrier::new(3);
        let create_worker = || {
            |_| {
                barrier.wait();
                Ok(())
            }
        };
        let result =
            try_for_each_parallel("test", 1, || permits.next()?, create_worker, |submit| (0..3).try_for_each(submit));
        assert_eq!(result, Ok(()));
    }

    #[test]
    fn try_for_each_parallel_stops_the_producer_after_a_job_fails() {
        let started_count = AtomicUsize::new(0);
        let create_worker = || {
            |job: u64| {
                started_count.fetch_add(1, Ordering::Relaxed);
                if job == 10 { Err(Error::corrupt("simulated failure of job 10")) } else { Ok(()) }
            }
        };
        let result =
            try_for_each_parallel("test", 2, || None::<()>, create_worker, |submit| (0..).try_for_each(submit));
        assert_eq!(result, Err(Error::corrupt("simulated failure of job 10")));
        assert_eq!(started_count.into_inner(), 11);
    }

    #[test]
    fn try_for_each_parallel_runs_the_queued_jobs_after_the_producer_panics() {
        let finished_count = AtomicUsize::new(0);
        let create_worker = || {
            |_| {
                finished_count.fetch_add(1, Ordering::Relaxed);
                Ok(())
            }
        };
        let produce_jobs = |submit: &mut dyn FnMut(u8) -> Result<()>| {
            (0..5).try_for_each(submit)?;
            panic!("producer");
        };
        let result = try_for_each_parallel("test", 8, || None::<()>, create_worker, produce_jobs);
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Internal);
        assert_eq!(finished_count.into_inner(), 5);
    }
}
