//! A caching DNS resolver.
//!
//! The SDK calls `getaddrinfo` for each new connection, and a job opens hundreds at once. A VPC's resolver drops
//! queries beyond 1,024 packets per second. With this resolver, concurrent connections share one lookup, and failures
//! are not cached.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use aws_smithy_runtime_api::client::dns::{DnsFuture, ResolveDns, ResolveDnsError};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;

/// `getaddrinfo` does not report a record's TTL. The cache TTL is short, because S3 changes its addresses every few
/// seconds.
const CACHE_TTL: Duration = Duration::from_secs(5);

type LookupResult = Result<Vec<IpAddr>, Arc<io::Error>>;
type LookupFunction = Box<dyn Fn(String) -> BoxFuture<'static, LookupResult> + Send + Sync>;

pub(super) struct CachingResolver {
    look_up_host: LookupFunction,
    ttl: Duration,
    entries: Mutex<HashMap<String, CacheEntry>>,
}

struct CacheEntry {
    start_time: Instant,
    lookup: Shared<BoxFuture<'static, LookupResult>>,
    use_count: usize,
}

impl CachingResolver {
    pub fn from_system_resolver() -> Self {
        let look_up_host = async |host: String| -> LookupResult {
            Ok(tokio::net::lookup_host((host, 0)).await?.map(|address| address.ip()).collect())
        };
        Self::new(Box::new(move |host| look_up_host(host).boxed()), CACHE_TTL)
    }

    fn new(look_up_host: LookupFunction, ttl: Duration) -> Self {
        Self { look_up_host, ttl, entries: Mutex::default() }
    }

    async fn resolve_host(&self, host: &str) -> LookupResult {
        let (lookup, use_index) = self.get_or_start_lookup(host);
        let mut addresses = lookup.await?;
        // The connector tries addresses in order, so rotation spreads the connections over all of them. Only the
        // leading address family is rotated, which preserves the system's preference for IPv4 or IPv6.
        let preferred_count =
            addresses.iter().take_while(|address| address.is_ipv4() == addresses[0].is_ipv4()).count();
        addresses[..preferred_count].rotate_left(use_index % preferred_count.max(1));
        Ok(addresses)
    }

    /// Returns the current lookup for `host`, and the number of earlier connections that used it.
    fn get_or_start_lookup(&self, host: &str) -> (Shared<BoxFuture<'static, LookupResult>>, usize) {
        let mut entries = self.entries.lock();
        entries
            .retain(|_, entry| entry.start_time.elapsed() < self.ttl && !matches!(entry.lookup.peek(), Some(Err(_))));
        let entry = entries.entry(host.to_owned()).or_insert_with(|| CacheEntry {
            start_time: Instant::now(),
            lookup: (self.look_up_host)(host.to_owned()).shared(),
            use_count: 0,
        });
        entry.use_count += 1;
        (entry.lookup.clone(), entry.use_count - 1)
    }
}

impl ResolveDns for CachingResolver {
    fn resolve_dns<'a>(&'a self, host: &'a str) -> DnsFuture<'a> {
        DnsFuture::new(async move { self.resolve_host(host).await.map_err(ResolveDnsError::new) })
    }
}

impl fmt::Debug for CachingResolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CachingResolver").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures_util::future::join_all;

    use super::*;

    const ADDRESSES: [&str; 3] = ["127.0.0.1", "127.0.0.2", "::1"];

    /// Returns a resolver whose first `failure_count` lookups fail, and the counter of its lookups.
    fn create_resolver(ttl: Duration, failure_count: usize) -> (CachingResolver, Arc<AtomicUsize>) {
        let lookup_count = Arc::new(AtomicUsize::new(0));
        let counter = lookup_count.clone();
        let look_up_host = move |_| {
            let should_fail = counter.fetch_add(1, Ordering::Relaxed) < failure_count;
            let lookup = async move {
                tokio::task::yield_now().await;
                if should_fail {
                    return Err(Arc::new(io::Error::other("simulated DNS lookup failure")));
                }
                Ok(ADDRESSES.map(|address| address.parse().unwrap()).to_vec())
            };
            lookup.boxed()
        };
        (CachingResolver::new(Box::new(look_up_host), ttl), lookup_count)
    }

    #[tokio::test]
    async fn concurrent_connections_share_one_lookup_and_rotate_its_addresses() {
        let (resolver, lookup_count) = create_resolver(Duration::MAX, 0);
        let results = join_all((0..300).map(|_| resolver.resolve_dns("a"))).await;
        assert_eq!(lookup_count.load(Ordering::Relaxed), 1);
        let orders: HashSet<String> = results.into_iter().map(|result| format!("{:?}", result.unwrap())).collect();
        assert_eq!(orders, ["[127.0.0.1, 127.0.0.2, ::1]", "[127.0.0.2, 127.0.0.1, ::1]"].map(String::from).into());
        resolver.resolve_dns("b").await.unwrap();
        assert_eq!(lookup_count.load(Ordering::Relaxed), 2);
    }

    #[tokio::test]
    async fn expired_entry_is_looked_up_again() {
        let (resolver, lookup_count) = create_resolver(Duration::ZERO, 0);
        resolver.resolve_dns("a").await.unwrap();
        resolver.resolve_dns("a").await.unwrap();
        assert_eq!(lookup_count.load(Ordering::Relaxed), 2);
    }

    #[tokio::test]
    async fn failed_lookup_is_not_cached() {
        let (resolver, _) = create_resolver(Duration::MAX, 1);
        resolver.resolve_dns("a").await.unwrap_err();
        assert_eq!(resolver.resolve_dns("a").await.unwrap().len(), ADDRESSES.len());
    }
}
