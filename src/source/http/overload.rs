//! Reads from a response whether a server is overloaded, and how long it wants to be left alone.

use std::time::{Duration, SystemTime};

use reqwest::header::{self, HeaderMap};
use reqwest::{Response, StatusCode};

use crate::error::{Cause, Fault};

/// A larger number of seconds is a Unix time, which is how GitHub and GitLab state the end of a limit.
const FIRST_UNIX_TIME: u64 = 1_000_000_000;

/// What an error response says about the server's load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    Unknown,
    /// With the time that it asks for, which is zero if it states none.
    Overloaded(Duration),
}

impl Load {
    pub fn of(response: &Response) -> Self {
        Self::read(response.status(), response.headers())
    }

    fn read(status: StatusCode, headers: &HeaderMap) -> Self {
        let wait = match status.as_u16() {
            429 | 503 => Some(retry_after(headers).or_else(|| end_of_limit(headers)).unwrap_or_default()),
            // GitHub answers so when a limit is used up. A true refusal may state limits too, but with some left.
            403 => retry_after(headers).or_else(|| value(headers, "x-ratelimit-remaining").and(end_of_limit(headers))),
            408 | 500..=599 => retry_after(headers),
            _ => None,
        };
        wait.map_or(Self::Unknown, Self::Overloaded)
    }

    /// Adds this to the fault that the same response gave.
    pub fn mark(self, fault: Fault) -> Fault {
        match self {
            Self::Overloaded(wait) if fault.cause == Cause::Transient => fault.overloaded(wait),
            _ => fault,
        }
    }
}

fn value<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().ok()?.trim())
}

/// By the server's own clock where it shows it, since this machine's may differ.
fn time_until(moment: SystemTime, headers: &HeaderMap) -> Duration {
    let now = value(headers, header::DATE.as_str()).and_then(|date| httpdate::parse_http_date(date).ok());
    moment.duration_since(now.unwrap_or_else(SystemTime::now)).unwrap_or_default()
}

fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.parse().ok()?).ok()
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = value(headers, header::RETRY_AFTER.as_str())?;
    seconds(text).or_else(|| Some(time_until(httpdate::parse_http_date(text).ok()?, headers)))
}

/// When the last of the limits that are used up ends. Servers follow several drafts of the `RateLimit` headers.
fn end_of_limit(headers: &HeaderMap) -> Option<Duration> {
    let mut limits = Vec::new();
    for text in headers.get_all("ratelimit").iter().filter_map(|text| text.to_str().ok()) {
        limits.push((parameter(text, "remaining"), parameter(text, "reset")));
        limits.extend(text.split(',').map(|policy| (parameter(policy, "r"), parameter(policy, "t"))));
    }
    for prefix in ["ratelimit", "x-ratelimit"] {
        limits.push((value(headers, &format!("{prefix}-remaining")), value(headers, &format!("{prefix}-reset"))));
    }
    let used_up = limits.into_iter().filter(|(remaining, _)| remaining.is_none_or(|remaining| remaining == "0"));
    let wait = |reset: Duration| match SystemTime::UNIX_EPOCH.checked_add(reset) {
        Some(moment) if reset.as_secs() >= FIRST_UNIX_TIME => time_until(moment, headers),
        _ => reset,
    };
    used_up.filter_map(|(_, reset)| seconds(reset?)).map(wait).max()
}

fn parameter<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.split([',', ';']).find_map(|part| part.trim().strip_prefix(name)?.strip_prefix('='))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(status: u16, headers: &[(&'static str, &str)]) -> Option<u64> {
        let mut map = HeaderMap::new();
        for (name, value) in [("date", "Tue, 14 Nov 2023 22:13:20 GMT")].iter().chain(headers) {
            map.append(*name, value.parse().unwrap());
        }
        match Load::read(StatusCode::from_u16(status).unwrap(), &map) {
            Load::Overloaded(wait) => Some(wait.as_secs()),
            Load::Unknown => None,
        }
    }

    #[test]
    fn only_some_answers_mean_overload() {
        assert_eq!([429, 503, 500, 502, 404].map(|status| wait(status, &[])), [Some(0), Some(0), None, None, None]);
        assert_eq!([502, 404].map(|status| wait(status, &[("retry-after", "7")])), [Some(7), None]);
    }

    #[test]
    fn each_way_to_state_a_wait_is_read() {
        for (headers, expected) in [
            (&[("retry-after", "60")][..], 60),
            (&[("retry-after", "Tue, 14 Nov 2023 22:14:00 GMT")], 40),
            (&[("retry-after", "-1")], 0),
            (&[("retry-after", "5"), ("ratelimit", "\"api\";r=0;t=55")], 5),
            (&[("ratelimit", "\"day\";r=90;t=8000, \"api\";r=0;t=55")], 55),
            (&[("ratelimit", "limit=10, remaining=0, reset=12")], 12),
            (&[("ratelimit-reset", "9")], 9),
            (&[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1700000030")], 30),
            (&[("x-ratelimit-remaining", "3"), ("x-ratelimit-reset", "1700000030")], 0),
        ] {
            assert_eq!(wait(429, headers), Some(expected), "{headers:?}");
        }
    }
}
