//! The variables by which an HTTP client finds a proxy.

/// Those that name one for a URL whose scheme is `http` or `https`.
pub fn proxy_variables(scheme: &str) -> [&'static str; 4] {
    let [lower, upper] = if scheme == "https" { ["https_proxy", "HTTPS_PROXY"] } else { ["http_proxy", "HTTP_PROXY"] };
    [lower, upper, "all_proxy", "ALL_PROXY"]
}
