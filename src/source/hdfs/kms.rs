//! Which KMS is asked for the keys of an encryption zone.

use std::collections::HashMap;

use url::Url;

use crate::error::{During, Fault, Result};
use crate::source::Policy;

const PROVIDER: &str = "hadoop.security.key.provider.path";

/// Leaves a KMS in `properties` only if Hadoop would ask that one and the node allows it. The library otherwise asks
/// the name node for its own. An error says why no key may be fetched, and is of no concern to other files.
pub fn choose(properties: &mut HashMap<String, String>, policy: &Policy) -> Result<()> {
    let ignores_name_node = properties.get("dfs.client.ignore.namenode.default.kms.uri");
    let is_wanted = ignores_name_node.is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let Some(provider) = properties.remove(PROVIDER).filter(|_| is_wanted) else { return Ok(()) };
    let urls = urls_of(&provider).ok_or_else(|| Fault::other(format!("`{PROVIDER}` does not name a KMS")))?;
    urls.iter().try_for_each(|url| policy.check(url)).during(|| format!("the KMS in `{PROVIDER}` may not be asked"))?;
    properties.insert(PROVIDER.to_owned(), provider);
    Ok(())
}

/// The servers in `kms://SCHEME@HOST;HOST:PORT/PATH`.
fn urls_of(provider: &str) -> Option<Vec<Url>> {
    let (scheme, rest) = provider.trim().strip_prefix("kms://")?.split_once('@')?;
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let (hosts, port) = authority.split_at(authority.rfind(':').unwrap_or(authority.len()));
    // The library must not be able to read another host into it.
    let is_plain = |host: &str| host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._[:]".contains(&byte));
    let is_valid = ["http", "https"].contains(&scheme) && port.bytes().skip(1).all(|byte| byte.is_ascii_digit());
    let url = |host: &str| {
        Url::parse(&format!("{scheme}://{host}{port}/{path}"))
            .ok()
            .filter(|_| is_valid && !host.is_empty() && is_plain(host))
    };
    hosts.split(';').map(str::trim).map(url).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_provider_names_each_of_its_servers_or_none() {
        let urls = |provider| Some(urls_of(provider)?.iter().map(Url::as_str).collect::<Vec<_>>().join(" "));
        assert_eq!(urls("kms://https@a;b:9600/kms").unwrap(), "https://a:9600/kms https://b:9600/kms");
        assert_eq!(urls("kms://http@a").unwrap(), "http://a/");
        for odd in
            ["jceks://file/keys", "kms://file@a/kms", "kms://http@a:1;b/kms", "kms://http@a@b/kms", "kms://http@/a"]
        {
            assert_eq!(urls(odd), None, "{odd}");
        }
    }
}
