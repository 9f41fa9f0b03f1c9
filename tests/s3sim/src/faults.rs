//! Injected faults, and the handles with which a test observes and ends them.
//!
//! The type parameter `S` is the simulator that a custom fault can access.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::matcher::RequestMatcher;
use crate::message::{Request, Response};
use crate::operation::Operation;

/// The timeout of [`FaultHandle::wait_for_hits`]. Only a failing test reaches it.
const WAIT_TIMEOUT: Duration = Duration::from_secs(300);

type FaultCallback<S> = Box<dyn Fn(&S, &Request) -> Option<Response> + Send + Sync>;

/// The effect of a fault on a selected request.
pub enum Fault<S> {
    /// The request is not executed, and the response has this status and error code.
    Reject(u16, &'static str),
    /// The request is executed, and the connection is closed without a response.
    DropResponse,
    /// The connection is closed after this many bytes of the response body.
    TruncateBody(u64),
    /// The request is blocked before its execution, until [`FaultHandle::release_requests`] or
    /// [`FaultHandle::discard_requests`] is called.
    BlockRequest,
    /// The request is executed, and its response is blocked in the same way.
    BlockResponse,
    /// See [`Fault::from_action`] and [`Fault::from_handler`].
    Custom(FaultCallback<S>),
}

impl<S> Fault<S> {
    /// 503 `SlowDown`.
    pub const SLOW_DOWN: Self = Self::Reject(503, "SlowDown");
    /// 500 `InternalError`.
    pub const INTERNAL_ERROR: Self = Self::Reject(500, "InternalError");
    /// 403 `AccessDenied`.
    pub const ACCESS_DENIED: Self = Self::Reject(403, "AccessDenied");
    /// 409 `ConditionalRequestConflict`, the response to one of two concurrent conditional writes.
    pub const CONFLICT: Self = Self::Reject(409, "ConditionalRequestConflict");
    /// An error body with status 200, which S3 can return for a copy or for CompleteMultipartUpload.
    pub const ERROR_IN_200: Self = Self::Reject(200, "InternalError");

    /// Creates a fault that calls `action` and then executes the request.
    pub fn from_action(action: impl Fn(&S) + Send + Sync + 'static) -> Self {
        Self::Custom(Box::new(move |s3, _| {
            action(s3);
            None
        }))
    }

    /// Creates a fault that sends the response of `handler` instead of executing the request.
    pub fn from_handler(handler: impl Fn(&S, &Request) -> Response + Send + Sync + 'static) -> Self {
        Self::Custom(Box::new(move |s3, request| Some(handler(s3, request))))
    }
}

/// A handle to an injected fault. The fault stays active when the handle is dropped.
#[derive(Clone, Default)]
pub struct FaultHandle(Arc<FaultMonitor>);

#[derive(Default)]
struct FaultMonitor {
    state: Mutex<FaultState>,
    state_changed: Condvar,
}

#[derive(Default)]
struct FaultState {
    match_count: usize,
    hit_count: usize,
    /// Set when the fault ends. The fault then applies to no further request.
    end_action: Option<BlockedRequestAction>,
}

/// The action for blocked requests when their fault ends.
#[derive(Clone, Copy, PartialEq)]
enum BlockedRequestAction {
    Release,
    Discard,
}

impl FaultHandle {
    /// Returns the number of requests that the fault has applied to.
    pub fn hit_count(&self) -> usize {
        self.0.state.lock().hit_count
    }

    /// Blocks until the fault has applied to `hit_count` requests. Panics after a timeout.
    #[track_caller]
    pub fn wait_for_hits(&self, hit_count: usize) {
        let is_reached = self.wait_for_hits_with_timeout(hit_count, WAIT_TIMEOUT);
        assert!(is_reached, "expected the fault to apply to {hit_count} requests, got {}", self.hit_count());
    }

    /// Blocks until the fault has applied to `hit_count` requests. Returns false if `timeout` elapses first.
    pub fn wait_for_hits_with_timeout(&self, hit_count: usize, timeout: Duration) -> bool {
        let mut state = self.0.state.lock();
        self.0.state_changed.wait_while_for(&mut state, |state| state.hit_count < hit_count, timeout);
        state.hit_count >= hit_count
    }

    /// Ends the fault, and unblocks its requests.
    pub fn release_requests(&self) {
        self.end_fault(BlockedRequestAction::Release);
    }

    /// Ends the fault, and closes the connections of its blocked requests.
    pub fn discard_requests(&self) {
        self.end_fault(BlockedRequestAction::Discard);
    }

    fn end_fault(&self, end_action: BlockedRequestAction) {
        self.0.state.lock().end_action.get_or_insert(end_action);
        self.0.state_changed.notify_all();
    }

    /// Counts `request` if it matches, and returns whether the fault applies to it.
    fn select_request(&self, matcher: &RequestMatcher, operation: Operation, request: &Request) -> bool {
        let mut state = self.0.state.lock();
        if state.end_action.is_some() || !matcher.is_match(operation, request) {
            return false;
        }
        state.match_count += 1;
        matcher.is_selected(state.match_count)
    }

    fn count_hit(&self) {
        self.0.state.lock().hit_count += 1;
        self.0.state_changed.notify_all();
    }

    /// Blocks until the fault ends. Returns true if the request is released, and false if it is discarded.
    pub(crate) fn wait_for_release(&self) -> bool {
        self.count_hit();
        let mut state = self.0.state.lock();
        self.0.state_changed.wait_while(&mut state, |state| state.end_action.is_none());
        state.end_action == Some(BlockedRequestAction::Release)
    }
}

/// How a request is processed after its faults are applied.
pub enum RequestAction {
    Execute,
    Discard,
    SendResponse(Response),
    DropResponse,
    BlockResponse(FaultHandle),
    TruncateBody(u64),
}

struct FaultRule<S> {
    matcher: RequestMatcher,
    fault: Fault<S>,
    handle: FaultHandle,
}

/// The active faults of one simulator.
pub struct FaultInjector<S>(Mutex<Vec<Arc<FaultRule<S>>>>);

impl<S> Default for FaultInjector<S> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<S> FaultInjector<S> {
    pub fn add_fault(&self, matcher: RequestMatcher, fault: Fault<S>) -> FaultHandle {
        let handle = FaultHandle::default();
        self.0.lock().push(Arc::new(FaultRule { matcher, fault, handle: handle.clone() }));
        handle
    }

    pub fn clear(&self) {
        for rule in self.0.lock().drain(..) {
            rule.handle.discard_requests();
        }
    }

    /// Applies the faults that select `request` in the order of their injection, until a fault determines the response.
    pub fn apply_faults(&self, s3: &S, operation: Operation, request: &Request) -> RequestAction {
        let is_selected = |rule: &&Arc<FaultRule<S>>| rule.handle.select_request(&rule.matcher, operation, request);
        // The lock is released before any fault is applied, because a fault can block or inject another.
        let rules: Vec<_> = self.0.lock().iter().filter(is_selected).cloned().collect();
        for rule in rules {
            let action = match &rule.fault {
                Fault::BlockRequest if rule.handle.wait_for_release() => continue,
                Fault::BlockRequest => return RequestAction::Discard,
                Fault::BlockResponse => return RequestAction::BlockResponse(rule.handle.clone()),
                Fault::Reject(status, code) => {
                    Some(RequestAction::SendResponse(Response::from_error_code(*status, code)))
                }
                Fault::DropResponse => Some(RequestAction::DropResponse),
                Fault::TruncateBody(len) => Some(RequestAction::TruncateBody(*len)),
                Fault::Custom(callback) => callback(s3, request).map(RequestAction::SendResponse),
            };
            rule.handle.count_hit();
            if let Some(action) = action {
                return action;
            }
        }
        RequestAction::Execute
    }
}
