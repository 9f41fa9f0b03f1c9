//! The resources that all jobs of one engine share: the memory budget, the stores and the decoder permits.

use std::sync::Arc;

use parking_lot::Mutex;
use s3unpack_archive::walker::{ParallelReadLimiter, ReadPermit};
use s3unpack_core::Result;
use s3unpack_store::{Cancellation, Connector, Location, LocationRole, ObjectRef, Store, UploadLimiter};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::memory::{MIN_PART_SIZE, MemoryBudget, MemoryHandle};
use crate::output::WriteContext;
use crate::source::ReadScheduler;

/// The maximum number of cached stores. Caching preserves a store's rate limits between jobs.
const MAX_CACHED_STORES: usize = 64;
/// Exceeds the number of runs that can exist at once, so only an exclusive run makes other runs wait.
const RUN_PERMIT_COUNT: u32 = 1 << 24;

pub(crate) struct EngineResources {
    pub budget: Arc<MemoryBudget>,
    pub read_scheduler: Arc<ReadScheduler>,
    pub connector: Arc<Connector>,
    network_limiter: Arc<UploadLimiter>,
    disk_limiter: Arc<UploadLimiter>,
    stores: Mutex<Vec<Store>>,
    /// Each run holds one permit while its rows are in memory, from the import to the commit.
    run_permits: Semaphore,
    /// Each archive holds one permit while it is being decoded.
    decoder_permits: Semaphore,
    /// Each thread that reads members of a zip or 7z holds one permit.
    worker_permits: Semaphore,
}

impl EngineResources {
    pub fn new(connector: Connector, memory_budget: Option<u64>) -> Result<Self> {
        let budget = Arc::new(MemoryBudget::new(memory_budget)?);
        let max_uploads = 3 * budget.max_connections;
        Ok(Self {
            read_scheduler: ReadScheduler::new(&budget),
            connector: Arc::new(connector),
            network_limiter: UploadLimiter::new(max_uploads, u64::MAX),
            disk_limiter: UploadLimiter::new(max_uploads, budget.core_count.max(2) as u64 * MIN_PART_SIZE),
            stores: Mutex::default(),
            run_permits: Semaphore::new(RUN_PERMIT_COUNT as usize),
            decoder_permits: Semaphore::new(budget.compute_max_decoders()),
            worker_permits: Semaphore::new(budget.compute_max_decoders()),
            budget,
        })
    }

    /// Returns the store that contains `location`, and the location's key in it.
    pub async fn open_location(&self, location: &Location, role: LocationRole) -> Result<ObjectRef> {
        let (backend, key) = Box::pin(self.connector.open(location, role)).await?;
        let mut stores = self.stores.lock();
        if let Some(store) = stores.iter().find(|store| std::ptr::addr_eq(store.backend(), Arc::as_ptr(&backend))) {
            return Ok(ObjectRef { store: store.clone(), key });
        }
        if stores.len() == MAX_CACHED_STORES {
            stores.remove(0);
        }
        let limiter = if backend.capabilities().is_local { &self.disk_limiter } else { &self.network_limiter };
        let store = Store::new(backend, Arc::clone(limiter), self.budget.max_connections);
        stores.push(store.clone());
        Ok(ObjectRef { store, key })
    }

    pub fn create_memory_handle(&self, is_exclusive: bool, cancellation: &Cancellation) -> MemoryHandle {
        MemoryHandle::new(&self.budget.work_pool, self.budget.core_count, is_exclusive, cancellation)
    }

    pub fn create_write_context(&self, dest: &ObjectRef) -> WriteContext {
        WriteContext {
            pool: Arc::clone(&self.budget.work_pool),
            upload_limiter: Arc::clone(dest.store.upload_limiter()),
            runtime: Handle::current(),
        }
    }

    /// Acquires the permit to start a run. If `is_exclusive`, waits until no other run exists, and also acquires every
    /// decoder permit.
    pub async fn acquire_run_permit(&self, is_exclusive: bool) -> (SemaphorePermit<'_>, Option<SemaphorePermit<'_>>) {
        let permit_count = if is_exclusive { RUN_PERMIT_COUNT } else { 1 };
        let run_permit = self.run_permits.acquire_many(permit_count).await.expect("the semaphore is never closed");
        let decoder_permits = if is_exclusive { Some(self.acquire_decoder_permit(true).await) } else { None };
        (run_permit, decoder_permits)
    }

    /// Waits for the permit to decode one archive or, if `is_exclusive`, for all such permits.
    pub async fn acquire_decoder_permit(&self, is_exclusive: bool) -> SemaphorePermit<'_> {
        let permit_count = if is_exclusive { self.budget.compute_max_decoders() as u32 } else { 1 };
        self.decoder_permits.acquire_many(permit_count).await.expect("the semaphore is never closed")
    }
}

/// The limits on one walk's worker threads and queued reads.
pub(crate) struct ParallelReadLimits<'a> {
    pub resources: &'a EngineResources,
    pub runtime: &'a Handle,
    pub cancellation: &'a Cancellation,
}

impl ParallelReadLimiter for ParallelReadLimits<'_> {
    fn try_acquire_worker_permit(&self) -> Option<ReadPermit<'_>> {
        Some(Box::new(self.resources.worker_permits.try_acquire().ok()?))
    }

    fn range_len(&self) -> u64 {
        self.resources.budget.compute_range_len()
    }

    fn acquire_queued_read_permit(&self, byte_count: u64) -> Result<ReadPermit<'_>> {
        let permit = self.resources.budget.queued_read_quota.acquire_bytes(byte_count);
        Ok(Box::new(self.runtime.block_on(self.cancellation.run_unless_stopped(permit))?))
    }
}
