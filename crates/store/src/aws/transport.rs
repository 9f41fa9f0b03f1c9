//! The HTTP client that all AWS clients share. TLS root certificates are loaded only when an https URL needs them.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aws_smithy_http_client::Connector;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_runtime_api::client::dns::SharedDnsResolver;
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpClient, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use parking_lot::Mutex;
use s3unpack_core::{Error, ErrorKind, Result};

use super::dns::CachingResolver;
use crate::error_chain::format_error_chain;

/// S3 closes idle connections after about 20 s, and some users report 5 s. A request that races with the close fails.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// Timeouts are a property of a pool, so the client has one pool for each combination of connect and read timeout.
pub(super) fn build_http_client() -> Result<SharedHttpClient> {
    let trust_store = Arc::new(load_trust_store()?);
    let resolver = SharedDnsResolver::new(CachingResolver::from_system_resolver());
    let pools_by_timeouts = Mutex::new(HashMap::new());
    Ok(http_client_fn(move |settings, _| {
        let create_pool = || {
            SharedHttpConnector::new(ConnectionPool {
                settings: settings.clone(),
                trust_store: trust_store.clone(),
                resolver: resolver.clone(),
                connectors: Default::default(),
            })
        };
        let timeouts = (settings.connect_timeout(), settings.read_timeout());
        pools_by_timeouts.lock().entry(timeouts).or_insert_with(create_pool).clone()
    }))
}

/// Returns the system's root certificates or, as in the AWS CLI, only those in `AWS_CA_BUNDLE` if it is set.
fn load_trust_store() -> Result<TrustStore> {
    let Some(path) = std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty()) else {
        return Ok(TrustStore::default());
    };
    let context = format!("cannot load AWS_CA_BUNDLE from {}", path.display());
    let pem =
        std::fs::read(&path).map_err(|error| Error::from_source(ErrorKind::Usage, error).with_context(&context))?;
    // The SDK panics on an invalid certificate, so validate the bundle first.
    reqwest::Certificate::from_pem_bundle(&pem)
        .and_then(|certificates| reqwest::Client::builder().tls_certs_only(certificates).build())
        .map_err(|error| Error::usage(format_error_chain(&error)).with_source(error).with_context(&context))?;
    Ok(TrustStore::empty().with_pem_certificate(pem))
}

#[derive(Debug)]
struct ConnectionPool {
    settings: HttpConnectorSettings,
    trust_store: Arc<TrustStore>,
    resolver: SharedDnsResolver,
    /// Indexed by `[uses_tls][is_get]`. A connection that has received a large response retains a 0.5 MB buffer, so
    /// GETs must not use the hundreds of connections that send uploads.
    connectors: [[OnceLock<Connector>; 2]; 2],
}

impl ConnectionPool {
    fn build_connector(&self, uses_tls: bool) -> Connector {
        let trust_store = if uses_tls { TrustStore::clone(&self.trust_store) } else { TrustStore::empty() };
        Connector::builder()
            .connector_settings(self.settings.clone())
            .enable_tcp_nodelay(true)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .proxy_config(ProxyConfig::from_env())
            .tls_provider(Provider::Rustls(CryptoMode::AwsLc))
            .tls_context(TlsContext::builder().with_trust_store(trust_store).build().expect("no server name is set"))
            .build_with_resolver(self.resolver.clone())
    }
}

impl HttpConnector for ConnectionPool {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let uses_tls = !request.uri().starts_with("http:");
        let is_get = request.method() == "GET";
        let connector = &self.connectors[usize::from(uses_tls)][usize::from(is_get)];
        connector.get_or_init(|| self.build_connector(uses_tls)).call(request)
    }
}
