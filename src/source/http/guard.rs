//! Keeps requests from a cloud's metadata service, which gives the machine's role to whoever asks.

use std::net::{IpAddr, SocketAddr};

use hyper_util::client::proxy::matcher::Matcher;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use url::Url;

use super::Route;
use crate::error::{Cause, Fault, Result};

/// It judges the addresses that are written out, which a client does not resolve. [`Resolver`] judges the others.
pub struct Guard {
    /// What the clients choose their proxies with.
    proxies: Matcher,
}

impl Guard {
    pub fn new() -> Self {
        Self { proxies: Matcher::from_system() }
    }

    pub fn check(&self, url: &Url, route: Route) -> Result<()> {
        if url.host_str().is_some_and(is_metadata_host) {
            return Err(refusal("the host"));
        }
        let origin = url.origin().ascii_serialization().parse().ok().filter(|_| route == Route::Usual);
        match origin.and_then(|origin| self.proxies.intercept(&origin)) {
            Some(proxy) if proxy.uri().host().is_some_and(is_metadata_host) => Err(refusal("the proxy")),
            _ => Ok(()),
        }
    }
}

/// The client connects to the very addresses that were judged, so a name cannot change its meaning in between.
pub struct Resolver;

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move { Ok(Box::new(resolve(name.as_str(), 0).await?.into_iter()) as Addrs) })
    }
}

/// The addresses of `host` that may be connected to.
pub async fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let found = tokio::net::lookup_host(format!("{host}:{port}")).await;
    let found = found.map_err(|error| Cause::Transient.fault(format!("cannot connect: {error}")).unreachable())?;
    let allowed: Vec<_> = found.filter(|found| !is_metadata(found.ip())).collect();
    if allowed.is_empty() { Err(refusal(&format!("`{host}`"))) } else { Ok(allowed) }
}

fn is_metadata(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => {
            address.is_unicast_link_local() || matches!(address.segments(), [0xfd00, 0xec2, ..] | [0xfd20, 0xce, ..])
        }
    }
}

/// Google's name counts too, since a proxy may be the one to resolve it.
fn is_metadata_host(host: &str) -> bool {
    host.trim_matches(['[', ']']).parse().is_ok_and(is_metadata)
        || host.trim_end_matches('.').eq_ignore_ascii_case("metadata.google.internal")
}

fn refusal(subject: &str) -> Fault {
    Cause::Refused
        .fault(format!("{subject} may be a cloud's metadata service, and the node's `instance_credentials` is off"))
        .hint("Use an address that is not link-local")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This only compares text. Nothing is resolved or contacted.
    #[test]
    fn a_metadata_address_is_known_in_any_spelling_as_a_host_or_a_proxy() {
        let is_allowed = |host: &str, proxy: &str, route| {
            let guard = Guard { proxies: Matcher::builder().all(proxy.to_owned()).no("near.test").build_lossy() };
            guard.check(&format!("http://{host}/").parse().unwrap(), route).is_ok()
        };
        for host in ["169.254.0.1", "[::ffff:169.254.0.1]", "[fd00:ec2::1]", "[fe80::1]", "Metadata.Google.Internal."] {
            assert!(!is_allowed(host, "", Route::Direct), "{host}");
            for proxy in [format!("{host}:80"), format!("socks5h://me:secret@{host}")] {
                assert!(!is_allowed("store.test", &proxy, Route::Usual), "{proxy}");
                assert!(
                    is_allowed("store.test", &proxy, Route::Direct) && is_allowed("near.test", &proxy, Route::Usual)
                );
            }
        }
        assert!(!is_allowed("0xa9fe0001", "", Route::Usual));
        assert!(is_allowed("127.0.0.1:9000", "proxy.test:3128", Route::Usual));
    }
}
