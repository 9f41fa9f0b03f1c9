//! Selects the requests that an injected fault applies to.

use crate::message::Request;
use crate::operation::Operation;

type Predicate = Box<dyn Fn(Operation, &Request) -> bool + Send + Sync>;

/// Selects requests. By default it selects only the first request that matches every predicate.
pub struct RequestMatcher {
    predicates: Vec<Predicate>,
    first_match: usize,
    match_limit: usize,
}

impl RequestMatcher {
    /// Creates a matcher with no predicate.
    pub fn match_any() -> Self {
        Self { predicates: Vec::new(), first_match: 1, match_limit: 1 }
    }

    /// Creates a matcher for requests of `operation`.
    pub fn from_operation(operation: Operation) -> Self {
        Self::match_any().with_predicate(move |actual, _| actual == operation)
    }

    /// Matches only requests whose key contains `substring`.
    pub fn with_key(self, substring: &str) -> Self {
        let substring = substring.to_owned();
        self.with_predicate(move |_, request| request.key.contains(&substring))
    }

    /// Matches only requests for which `predicate` returns true.
    pub fn with_predicate(mut self, predicate: impl Fn(Operation, &Request) -> bool + Send + Sync + 'static) -> Self {
        self.predicates.push(Box::new(predicate));
        self
    }

    /// Starts the selection at match number `first_match`, counted from 1.
    pub fn with_first_match(self, first_match: usize) -> Self {
        Self { first_match, ..self }
    }

    /// Selects `match_limit` consecutive matches.
    pub fn with_match_limit(self, match_limit: usize) -> Self {
        Self { match_limit, ..self }
    }

    /// Selects every match after the start of the selection.
    pub fn without_match_limit(self) -> Self {
        self.with_match_limit(usize::MAX)
    }

    pub(crate) fn is_match(&self, operation: Operation, request: &Request) -> bool {
        self.predicates.iter().all(|predicate| predicate(operation, request))
    }

    /// Returns whether match number `match_number`, counted from 1, is selected.
    pub(crate) fn is_selected(&self, match_number: usize) -> bool {
        match_number.checked_sub(self.first_match).is_some_and(|index| index < self.match_limit)
    }
}
