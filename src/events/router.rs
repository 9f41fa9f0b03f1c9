//! Converts requests into jobs, within the configured source prefix and DEST.
//!
//! The router never concludes that an object is deleted, because the 404 of a HEAD has no error code and may come from
//! a gateway or a missing bucket. It passes such an object to the engine, which confirms the deletion with a GET.

use std::time::UNIX_EPOCH;

use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_engine::{
    ArchiveReport, ArchiveStatus, Control, Event, Job, STATE_DIRECTORY, SkipReason, SourcePrefix, Trigger,
};
use s3unpack_store::{Location, LocationRole, ObjectInfo};

use super::request::{BatchTask, DirectRequest, EventObject, Request};
use crate::engine::Engine;
use crate::error::FrontendError;

/// With these segments, a message's `dest` could resolve to a location outside DEST or in the state prefix.
const RESERVED_DEST_SEGMENTS: [&str; 3] = [".", "..", STATE_DIRECTORY];

pub(crate) struct EventRouter {
    engine: Engine,
    dest: Option<Location>,
    source_prefix: SourcePrefix,
}

impl EventRouter {
    pub fn new(engine: Engine, dest: Option<Location>, source_prefix: SourcePrefix) -> Result<Self> {
        if let Some(url @ Location::Http(_)) = &dest {
            return Err(Error::usage(format!("invalid DEST {url}: expected an S3 prefix or a local directory")));
        }
        Ok(Self { engine, dest, source_prefix })
    }

    /// Returns the jobs for a request from a bucket, a topic or a queue. An object that needs no job is reported to the
    /// observer of `control` as skipped.
    pub async fn route_request(&self, request: &Request, control: &Control) -> Result<Vec<Job>> {
        match request {
            Request::Created(object) => self.route_creation(object, control).await,
            Request::Removed(object) => self.route_removal(object, control).await,
            Request::Direct(request) => Ok(vec![self.route_message_request(request)?]),
        }
    }

    /// Returns the job for a direct invocation. Without `dest`, a source under the source prefix writes the same keys
    /// as its event.
    pub fn route_direct_request(&self, request: &DirectRequest) -> Result<Job> {
        let dest = match &request.dest {
            Some(dest) => dest.parse()?,
            None => self.get_dest()?.clone(),
        };
        let mut job = Job::new(request.source.parse()?, dest);
        if request.dest.is_none() && self.is_under_source_prefix(&job.source) {
            job.source_prefix = Some(self.source_prefix.clone());
        }
        if let Some(text) = &request.time {
            let time = chrono::DateTime::parse_from_rfc3339(text);
            job.time = time.map_err(|source| FrontendError::InvalidTime { text: text.clone(), source })?.into();
            // serde cannot serialize a `SystemTime` before `UNIX_EPOCH` into a continuation event.
            if job.time < UNIX_EPOCH {
                return Err(Error::usage(format!("invalid time {text:?}: expected 1970 or later")));
            }
        }
        Ok(job)
    }

    /// Returns the jobs for a Batch Operations task. Fails if the task's object is outside the source prefix or is not
    /// the current version, because no later event would process a skipped task.
    pub async fn route_task(&self, task: &BatchTask, control: &Control) -> Result<Vec<Job>> {
        let object = task.to_object()?;
        let url = build_location(&object, &object.candidate_keys[0]).to_string();
        let mut keys = self.select_keys(&object);
        if keys.is_empty() {
            return Err(self.build_source_prefix_error(url));
        }
        let existing_objects = self.head_objects(&object.bucket, &keys).await?;
        if !existing_objects.is_empty() {
            let is_task_version = |info: &ObjectInfo| {
                object.version_id.as_ref().is_none_or(|id| id == info.version_id.as_deref().unwrap_or("null"))
            };
            keys = existing_objects.iter().filter(|(_, info)| is_task_version(info)).map(|(key, _)| *key).collect();
        }
        if keys.is_empty() {
            let actual = object.version_id.clone().unwrap_or_default();
            let current_id = existing_objects.first().and_then(|(_, info)| info.version_id.as_deref());
            let expected = current_id.unwrap_or("null").to_owned();
            return Err(FrontendError::NoncurrentVersion { url, actual, expected }.into());
        }
        let trigger = Trigger::Event { etag: None, version_id: object.version_id.clone() };
        self.build_event_jobs(&object, &keys, trigger, control)
    }

    /// Validates `request` from a queue or topic message, and returns its job. Permission to send a message must not
    /// grant more than permission to upload.
    fn route_message_request(&self, request: &DirectRequest) -> Result<Job> {
        let job = self.route_direct_request(request)?;
        let configured_dest = self.get_dest()?;
        if !self.is_under_source_prefix(&job.source) {
            return Err(self.build_source_prefix_error(job.source.to_string()));
        }
        let has_custom_dest = job.dest != *configured_dest;
        if has_custom_dest && !contains_location(configured_dest, &job.dest) {
            let expected = configured_dest.to_string();
            return Err(FrontendError::OutsideDest { actual: job.dest.to_string(), expected }.into());
        }
        if has_custom_dest && has_reserved_segment(&job.dest) {
            return Err(FrontendError::ReservedDestSegment(job.dest.to_string()).into());
        }
        // The engine skips only the objects under `job.dest`, so it would read other outputs in `configured_dest`.
        let includes_outputs = has_custom_dest && contains_location(&job.source, configured_dest);
        if includes_outputs || contains_location(configured_dest, &job.source) {
            let dest = configured_dest.to_string();
            return Err(FrontendError::SourceOverlapsDest { url: job.source.to_string(), dest }.into());
        }
        Ok(job)
    }

    async fn route_creation(&self, object: &EventObject, control: &Control) -> Result<Vec<Job>> {
        let mut keys = self.select_keys(object);
        if keys.is_empty() {
            // The engine reports the object as skipped.
            keys.push(&object.candidate_keys[0]);
        }
        if keys.len() > 1 {
            let mut existing_objects = self.head_objects(&object.bucket, &keys).await?;
            existing_objects.retain(|(_, info)| object.etag.as_ref().is_none_or(|etag| *etag == info.etag));
            // If both candidate keys exist with the event's ETag, the event is ambiguous, so both are expanded.
            if !existing_objects.is_empty() {
                keys = existing_objects.into_iter().map(|(key, _)| key).collect();
            }
        }
        let trigger = Trigger::Event { etag: object.etag.clone(), version_id: object.version_id.clone() };
        self.build_event_jobs(object, &keys, trigger, control)
    }

    /// Returns the jobs for a removal event. A job expands the version of `object` that is now current or, if no
    /// version exists, deletes the state of a paused job.
    async fn route_removal(&self, object: &EventObject, control: &Control) -> Result<Vec<Job>> {
        let mut keys = self.select_keys(object);
        if keys.is_empty() {
            // The engine reports the object as skipped.
            keys.push(&object.candidate_keys[0]);
        } else if object.version_id.is_none() {
            // Without versioning, an object that exists was uploaded after the removal, and has its own event.
            for (existing_key, _) in self.head_objects(&object.bucket, &keys).await? {
                keys.retain(|key| *key != existing_key);
                report_skipped_object(&build_location(object, existing_key), SkipReason::Replaced, control);
            }
        }
        self.build_event_jobs(object, &keys, Trigger::Event { etag: None, version_id: None }, control)
    }

    /// Returns the candidate keys of `object` that are under the source prefix.
    fn select_keys<'a>(&self, object: &'a EventObject) -> Vec<&'a str> {
        let keys = object.candidate_keys.iter().map(String::as_str);
        keys.filter(|key| self.source_prefix.strip_from(key).is_some()).collect()
    }

    /// Sends a HEAD request for each of `keys`, and returns the existing keys with their metadata.
    async fn head_objects<'a>(&self, bucket: &str, keys: &[&'a str]) -> Result<Vec<(&'a str, ObjectInfo)>> {
        let bucket_root = Location::S3 { bucket: bucket.into(), key: String::new() };
        let store = Box::pin(self.engine.inner().open(&bucket_root, LocationRole::Source)).await?.store;
        let mut existing_objects = Vec::new();
        let mut denied_error = None;
        for &key in keys {
            match Box::pin(store.head(key)).await {
                Ok(info) => existing_objects.extend(info.map(|info| (key, info))),
                // Without s3:ListBucket, S3 responds with 403 for the candidate that does not exist.
                Err(error) if error.kind() == ErrorKind::Denied => denied_error = Some(error),
                Err(error) => return Err(error),
            }
        }
        match denied_error {
            Some(error) if existing_objects.is_empty() => Err(error),
            _ => Ok(existing_objects),
        }
    }

    fn build_event_jobs(
        &self,
        object: &EventObject,
        keys: &[&str],
        trigger: Trigger,
        control: &Control,
    ) -> Result<Vec<Job>> {
        let dest = self.get_dest()?;
        let mut jobs = Vec::with_capacity(keys.len());
        for key in keys {
            let source = build_location(object, key);
            // The engine would treat the key of a directory marker as a prefix, and expand every object under it.
            if key.is_empty() || key.ends_with('/') {
                report_skipped_object(&source, SkipReason::NotAnArchive, control);
                continue;
            }
            let source_prefix = Some(self.source_prefix.clone());
            jobs.push(Job { trigger: trigger.clone(), source_prefix, ..Job::new(source, dest.clone()) });
        }
        Ok(jobs)
    }

    fn is_under_source_prefix(&self, source: &Location) -> bool {
        matches!(source, Location::S3 { key, .. } if self.source_prefix.strip_from(key).is_some())
    }

    fn build_source_prefix_error(&self, url: String) -> Error {
        FrontendError::OutsideSourcePrefix { url, source_prefix: self.source_prefix.as_str().into() }.into()
    }

    fn get_dest(&self) -> Result<&Location> {
        Ok(self.dest.as_ref().ok_or(FrontendError::MissingDest)?)
    }
}

fn build_location(object: &EventObject, key: &str) -> Location {
    Location::S3 { bucket: object.bucket.clone(), key: key.into() }
}

fn report_skipped_object(source: &Location, reason: SkipReason, control: &Control) {
    let mut report = ArchiveReport::new(source.to_string(), ArchiveStatus::Skipped);
    report.skip_reason = Some(reason);
    control.emit(Event::Archive(&report));
}

fn has_reserved_segment(dest: &Location) -> bool {
    matches!(dest, Location::S3 { key, .. } if key.split('/').any(|segment| RESERVED_DEST_SEGMENTS.contains(&segment)))
}

/// Returns whether `location` equals `prefix` or is under it. Both must be S3 locations. Only complete segments match.
pub(crate) fn contains_location(prefix: &Location, location: &Location) -> bool {
    let Location::S3 { bucket: prefix_bucket, key: prefix_key } = prefix else { return false };
    let Location::S3 { bucket, key } = location else { return false };
    let prefix_key = prefix_key.trim_end_matches('/');
    prefix_bucket == bucket && (prefix_key.is_empty() || format!("{key}/").starts_with(&format!("{prefix_key}/")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::Options;

    fn build_router(dest: &str, source_prefix: &str) -> EventRouter {
        let engine = Engine::new(Options::default()).unwrap();
        EventRouter::new(engine, Some(dest.parse().unwrap()), source_prefix.parse().unwrap()).unwrap()
    }

    fn build_request(source: &str, dest: Option<&str>) -> DirectRequest {
        DirectRequest { source: source.into(), dest: dest.map(Into::into), time: None }
    }

    #[test]
    fn message_that_reads_outputs_or_writes_state_is_rejected() {
        let router = build_router("s3://b/in/out/", "in/");
        for (source, dest, is_accepted) in [
            ("s3://b/in/", "s3://b/in/out/", true),
            ("s3://b/in/a.zip", "s3://b/in/out/a/", true),
            ("s3://b/in/", "s3://b/in/out/again/", false),
            ("s3://b/in/out/a.zip", "s3://b/in/out/", false),
            ("s3://b/in/a.zip", "s3://b/in/out/../up/", false),
            ("s3://b/in/a.zip", "s3://b/in/out/_s3unpack/", false),
        ] {
            let result = router.route_message_request(&build_request(source, Some(dest)));
            assert_eq!(result.is_ok(), is_accepted, "{source} {dest}");
        }
    }

    #[test]
    fn message_outside_the_source_prefix_or_dest_is_rejected() {
        let router = build_router("s3://b/out/", "in");
        for (source, dest, is_accepted) in [
            ("s3://b/in/2026/", None, true),
            ("s3://b/in/a.zip", Some("s3://b/out/a"), true),
            ("http://127.0.0.1/in/a.zip", None, false),
            ("in/a.zip", None, false),
            ("s3://b/private/a.zip", None, false),
            ("s3://b/internal/a.zip", None, false),
            ("s3://b/in/a.zip", Some("s3://c/out/"), false),
            ("s3://b/in/a.zip", Some("s3://b/outer/"), false),
            ("s3://b/in/a.zip", Some("out/"), false),
        ] {
            let result = router.route_message_request(&build_request(source, dest));
            assert_eq!(result.is_ok(), is_accepted, "{source} {dest:?}");
        }
    }

    #[test]
    fn request_has_the_source_prefix_only_without_dest_and_under_the_prefix() {
        let router = build_router("s3://b/out/", "in");
        for (source, dest, has_source_prefix) in [
            ("s3://b/in/d/a.zip", None, true),
            ("s3://b/in/d/", None, true),
            ("s3://b/in/d/a.zip", Some("s3://b/out/"), false),
            ("s3://b/internal/a.zip", None, false),
        ] {
            let job = router.route_direct_request(&build_request(source, dest)).unwrap();
            assert_eq!(job.source_prefix.is_some(), has_source_prefix, "{source} {dest:?}");
            assert_eq!(job.trigger, Trigger::Request);
        }
    }

    #[tokio::test]
    async fn creation_keeps_its_version_and_removal_follows_the_current_version() {
        let router = build_router("s3://b/out/", "in/");
        let build_object = || EventObject {
            bucket: "b".into(),
            candidate_keys: vec!["in/a.zip".into()],
            etag: Some("e".into()),
            version_id: Some("v".into()),
        };
        for (request, expected_trigger) in [
            (Request::Created(build_object()), Trigger::Event { etag: Some("e".into()), version_id: Some("v".into()) }),
            (Request::Removed(build_object()), Trigger::Event { etag: None, version_id: None }),
        ] {
            let jobs = router.route_request(&request, &Control::default()).await.unwrap();
            assert_eq!(jobs.into_iter().map(|job| job.trigger).collect::<Vec<_>>(), [expected_trigger]);
        }
    }
}
