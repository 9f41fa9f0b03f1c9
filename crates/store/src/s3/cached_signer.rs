//! Signs requests with the credentials, time, scope and endpoint that the SDK used for an earlier request.
//!
//! Only standard Signature Version 4 is cached. Anonymous reads, directory buckets and Multi-Region Access Points
//! always use the SDK.
//!
//! The canonical request is built here because that takes 2.2 µs, whereas `aws_sigv4::http_request::sign` takes 7.2 µs,
//! which would add 6% to the CPU time of a small PUT. A test compares the signatures of both implementations.

use std::ffi::OsString;
use std::fmt::{self, Write};
use std::time::{Duration, SystemTime};

use aws_runtime::auth::sigv4::SigV4AuthScheme;
use aws_sdk_s3::config::http::HttpRequest;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{ConfigBag, Credentials, RuntimeComponents};
use aws_sdk_s3::error::BoxError;
use aws_sdk_s3::primitives::SdkBody;
use aws_sigv4::sign::v4::{calculate_signature, generate_signing_key};
use aws_smithy_runtime_api::client::auth::{AuthScheme, AuthSchemeEndpointConfig, AuthSchemeId, Sign};
use aws_smithy_runtime_api::client::http::{HttpClient, HttpConnectorSettings, SharedHttpConnector};
use aws_smithy_runtime_api::client::identity::{Identity, SharedIdentityResolver};
use aws_smithy_runtime_api::client::runtime_components::GetIdentityResolver;
use aws_smithy_runtime_api::http::HttpError;
use chrono::NaiveDateTime;
use percent_encoding::utf8_percent_encode;
use sha2::{Digest, Sha256};

use super::encoding::{PATH_ENCODE_SET, QUERY_ENCODE_SET};
use super::request::{HeaderList, HttpMethod, ObjectRequest, insert_headers};

/// S3 accepts a signing time for 15 minutes. The cache lifetime is shorter, so that the SDK runs often enough to
/// refresh credentials.
const CACHE_LIFETIME: Duration = Duration::from_secs(10);
/// The signed headers that are equal in all requests.
const COMMON_SIGNED_HEADERS: [&str; 3] = ["x-amz-date", "x-amz-request-payer", "x-amz-security-token"];
/// Lambda detects recursive invocations through this header.
const TRACE_ID_HEADER: &str = "x-amzn-trace-id";
/// The SDK's source for `TRACE_ID_HEADER`. Its value changes with each Lambda invocation.
const TRACE_ID_VARIABLE: &str = "_X_AMZN_TRACE_ID";
const EMPTY_BODY_SHA256: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

pub(super) struct CachedSigner {
    pub connector: SharedHttpConnector,
    parameters: SigningParameters,
    unsigned_headers: HeaderList,
    trace_id: Option<OsString>,
    expiration: SystemTime,
}

/// Omits the fields, which contain secrets.
impl fmt::Debug for CachedSigner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CachedSigner").finish_non_exhaustive()
    }
}

impl CachedSigner {
    /// Captures the parameters of a request for `key` that the SDK has signed. Returns `None` if it uses another auth
    /// scheme, or if its credentials expire soon.
    pub fn from_signed_request(
        request: &HttpRequest,
        key: &str,
        components: &RuntimeComponents,
        config: &ConfigBag,
    ) -> Option<Self> {
        let identity = request.extension::<Identity>()?;
        let expiration = SystemTime::now() + CACHE_LIFETIME;
        if identity.expiration().is_some_and(|time| time < expiration + CACHE_LIFETIME) {
            return None;
        }
        let mut connector_settings = HttpConnectorSettings::builder();
        connector_settings.set_connect_timeout(config.load::<TimeoutConfig>()?.connect_timeout());
        let secret_key = identity.data::<Credentials>()?.secret_access_key();
        Some(Self {
            connector: components.http_client()?.http_connector(&connector_settings.build(), components),
            parameters: SigningParameters::from_signed_request(request, key, secret_key)?,
            unsigned_headers: copy_headers(request, &["user-agent", TRACE_ID_HEADER]),
            trace_id: std::env::var_os(TRACE_ID_VARIABLE),
            expiration,
        })
    }

    /// Returns false after the expiration, after the clock was set back, and in a later Lambda invocation.
    pub fn is_valid(&self) -> bool {
        let remaining_time = self.expiration.duration_since(SystemTime::now());
        let is_same_invocation = self.trace_id.is_none() || self.trace_id == std::env::var_os(TRACE_ID_VARIABLE);
        remaining_time.is_ok_and(|time| time <= CACHE_LIFETIME) && is_same_invocation
    }

    pub fn build_request(&self, request: &ObjectRequest<'_>) -> Result<HttpRequest, HttpError> {
        let mut http_request = self.parameters.build_signed_request(request)?;
        insert_headers(&mut http_request, &self.unsigned_headers)?;
        Ok(http_request)
    }
}

struct SigningParameters {
    /// The scheme and host of the endpoint.
    origin: String,
    /// The part of the URL path that precedes the key.
    path_prefix: String,
    common_headers: HeaderList,
    /// The algorithm, time and scope lines of the string to sign.
    string_to_sign_prefix: String,
    /// The algorithm and `Credential` of the Authorization header.
    authorization_prefix: String,
    signing_key: Vec<u8>,
}

impl SigningParameters {
    fn from_signed_request(request: &HttpRequest, key: &str, secret_key: &str) -> Option<Self> {
        let encoded_key = utf8_percent_encode(key, PATH_ENCODE_SET).to_string();
        let bucket_url = request.uri().split('?').next()?.strip_suffix(&encoded_key)?;
        let (scheme, host_and_path) = bucket_url.split_once("://")?;
        let (host, path_prefix) = host_and_path.split_at(host_and_path.find('/')?);
        let (authorization_prefix, _) = request.headers().get("authorization")?.split_once(',')?;
        let (_, scope) = authorization_prefix.strip_prefix("AWS4-HMAC-SHA256 Credential=")?.split_once('/')?;
        let [_, region, service, "aws4_request"] = scope.split('/').collect::<Vec<_>>()[..] else { return None };
        let date = request.headers().get("x-amz-date")?;
        let signing_time = NaiveDateTime::parse_from_str(date, "%Y%m%dT%H%M%SZ").ok()?.and_utc().into();
        let mut common_headers = copy_headers(request, &COMMON_SIGNED_HEADERS);
        common_headers.push(("host".into(), host.into()));
        Some(Self {
            origin: format!("{scheme}://{host}"),
            path_prefix: path_prefix.into(),
            common_headers,
            string_to_sign_prefix: format!("AWS4-HMAC-SHA256\n{date}\n{scope}\n"),
            authorization_prefix: authorization_prefix.into(),
            signing_key: generate_signing_key(secret_key, signing_time, region, service).as_ref().to_vec(),
        })
    }

    fn build_signed_request(&self, request: &ObjectRequest<'_>) -> Result<HttpRequest, HttpError> {
        let (method, payload_hash, body) = match request.method {
            HttpMethod::Get => ("GET", EMPTY_BODY_SHA256, SdkBody::empty()),
            HttpMethod::Head => ("HEAD", EMPTY_BODY_SHA256, SdkBody::empty()),
            HttpMethod::Put(body) => ("PUT", "UNSIGNED-PAYLOAD", body.clone().into()),
        };
        let mut url = String::with_capacity(self.origin.len() + self.path_prefix.len() + 2 * request.key.len());
        url.extend([self.origin.as_str(), &self.path_prefix]);
        url.extend(utf8_percent_encode(request.key, PATH_ENCODE_SET));
        let query = request.version_id.map(|id| format!("versionId={}", utf8_percent_encode(id, QUERY_ENCODE_SET)));
        let mut signed_headers = Vec::with_capacity(self.common_headers.len() + request.headers.len() + 1);
        let headers = self.common_headers.iter().chain(&request.headers);
        signed_headers.extend(headers.map(|(name, value)| (&**name, value.as_str())));
        signed_headers.push(("x-amz-content-sha256", payload_hash));
        signed_headers.sort_unstable();
        let path = &url[self.origin.len()..];
        let authorization = self.compute_authorization(method, path, query.as_deref(), &signed_headers, payload_hash);

        url.extend(query.iter().flat_map(|query| ["?", query]));
        let mut http_request = HttpRequest::new(body);
        http_request.set_method(method)?;
        http_request.set_uri(url)?;
        insert_headers(&mut http_request, &self.common_headers)?;
        insert_headers(&mut http_request, &request.headers)?;
        http_request.headers_mut().insert("x-amz-content-sha256", payload_hash);
        http_request.headers_mut().try_insert("authorization", authorization)?;
        if let HttpMethod::Put(body) = request.method {
            http_request.headers_mut().insert("content-length", body.len().to_string());
        }
        Ok(http_request)
    }

    /// Returns the Authorization header. `signed_headers` must be sorted by name.
    fn compute_authorization(
        &self,
        method: &str,
        path: &str,
        query: Option<&str>,
        signed_headers: &[(&str, &str)],
        payload_hash: &str,
    ) -> String {
        let mut canonical_request = String::with_capacity(1024);
        let mut header_names = String::with_capacity(256);
        canonical_request.extend([method, "\n", path, "\n", query.unwrap_or_default(), "\n"]);
        for (name, value) in signed_headers {
            canonical_request.extend([name, ":"]);
            // A canonical value is trimmed, and each run of spaces becomes one space.
            for (index, word) in value.split(' ').filter(|word| !word.is_empty()).enumerate() {
                canonical_request.extend([if index == 0 { "" } else { " " }, word]);
            }
            canonical_request.push('\n');
            header_names.extend([if header_names.is_empty() { "" } else { ";" }, name]);
        }
        canonical_request.extend(["\n", &header_names, "\n", payload_hash]);
        let digest = Sha256::digest(&canonical_request);
        // Reuses the allocation of `canonical_request`.
        let mut string_to_sign = canonical_request;
        string_to_sign.clone_from(&self.string_to_sign_prefix);
        for digest_half in digest.as_chunks().0 {
            _ = write!(string_to_sign, "{:032x}", u128::from_be_bytes(*digest_half));
        }
        let signature = calculate_signature(&self.signing_key, string_to_sign.as_bytes());
        [&self.authorization_prefix, ", SignedHeaders=", &header_names, ", Signature=", &signature].concat()
    }
}

fn copy_headers(request: &HttpRequest, names: &[&'static str]) -> HeaderList {
    names.iter().filter_map(|name| Some(((*name).into(), request.headers().get(name)?.into()))).collect()
}

/// The SDK's SigV4 scheme, extended to attach the signing identity to each request.
#[derive(Debug, Default)]
pub(super) struct IdentityCapturingAuthScheme(SigV4AuthScheme);

impl AuthScheme for IdentityCapturingAuthScheme {
    fn scheme_id(&self) -> AuthSchemeId {
        self.0.scheme_id()
    }

    fn identity_resolver(&self, resolvers: &dyn GetIdentityResolver) -> Option<SharedIdentityResolver> {
        self.0.identity_resolver(resolvers)
    }

    fn signer(&self) -> &dyn Sign {
        self
    }
}

impl Sign for IdentityCapturingAuthScheme {
    fn sign_http_request(
        &self,
        request: &mut HttpRequest,
        identity: &Identity,
        endpoint: AuthSchemeEndpointConfig<'_>,
        components: &RuntimeComponents,
        config: &ConfigBag,
    ) -> Result<(), BoxError> {
        request.add_extension(identity.clone());
        self.0.signer().sign_http_request(request, identity, endpoint, components, config)
    }
}

#[cfg(test)]
mod tests {
    use aws_sigv4::http_request::{
        PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode, sign,
    };
    use aws_sigv4::sign::v4::SigningParams;
    use bytes::Bytes;

    use super::*;

    /// Signs `request` with `aws_sigv4`, using the SDK's settings for S3.
    fn sign_with_library(request: &mut HttpRequest) {
        let identity = Credentials::new("KEY", "secret", Some("to/ken=".into()), None, "test").into();
        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000);
        let params = SigningParams::builder().identity(&identity).region("eu-west-3").name("s3").time(time);
        let params = params.settings(settings).build().unwrap().into();
        let body = if request.method() == "PUT" { SignableBody::UnsignedPayload } else { SignableBody::Bytes(b"") };
        let headers = request.headers().iter().filter(|(name, _)| !matches!(*name, "content-length" | "host"));
        let signable_request = SignableRequest::new(request.method(), request.uri(), headers, body).unwrap();
        for (name, value) in sign(signable_request, &params).unwrap().output().headers() {
            request.headers_mut().insert(name.to_owned(), value.to_owned());
        }
    }

    fn generate_text(rng: &mut fastrand::Rng, alphabet: &str) -> String {
        let characters: Vec<char> = alphabet.chars().collect();
        (0..rng.usize(1..12)).map(|_| characters[rng.usize(..characters.len())]).collect()
    }

    #[test]
    fn signature_of_a_random_request_equals_that_of_aws_sigv4() {
        let mut rng = fastrand::Rng::with_seed(1);
        let body = Bytes::from("x");
        for bucket_url in ["https://b.s3.eu-west-3.amazonaws.com/", "http://127.0.0.1:9000/b/", "http://[::1]:9/p/b/"] {
            let mut sdk_request = HttpRequest::get(format!("{bucket_url}a%20b/c?x-id=GetObject")).unwrap();
            sign_with_library(&mut sdk_request);
            let parameters = SigningParameters::from_signed_request(&sdk_request, "a b/c", "secret").unwrap();
            for index in 0..300 {
                let key = generate_text(&mut rng, "aZ0/. +%?#&=~*'é\n");
                let version_id = generate_text(&mut rng, "aZ0/.+=_");
                let headers = ["x-amz-meta-a-b", "if-match", "x-amz-meta-a"]
                    .map(|name| (name.into(), generate_text(&mut rng, "a\",  :")));
                let object_request = ObjectRequest {
                    method: [HttpMethod::Get, HttpMethod::Head, HttpMethod::Put(&body)][index % 3],
                    key: &key,
                    version_id: (index % 2 == 0).then_some(&version_id),
                    headers: headers.into(),
                };
                let mut request = parameters.build_signed_request(&object_request).unwrap();
                assert!(request.uri().starts_with(bucket_url));
                let actual = request.headers_mut().remove("authorization");
                sign_with_library(&mut request);
                assert_eq!(actual.as_deref(), request.headers().get("authorization"), "{request:?}");
            }
        }
    }
}
