//! Sends WebHDFS requests: to the active name node, as the right user, and on to where it points.

use std::sync::Arc;

use reqwest::{Method, RequestBuilder, Response, StatusCode, header};
use tokio::sync::{Mutex, OnceCell};
use tokio::task::spawn_blocking;
use url::Url;

use super::{json, login, umask};
use crate::error::{Cause, Fault, Result};
use crate::resource::{decode_path, encode_name};
use crate::source::Policy;
use crate::source::hadoop::{Chunks, Failover, Setup, exception_fault, no_credentials, rejects_token};
use crate::source::http::{Clients, Load, Route};
use crate::source::uploading::note_activity;

pub struct Request<'a> {
    method: Method,
    path: &'a str,
    parameters: Vec<(&'static str, String)>,
}

impl<'a> Request<'a> {
    pub fn new(method: Method, path: &'a str, operation: &str) -> Self {
        Self { method, path, parameters: vec![("op", operation.to_owned())] }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.parameters.push((name, value.to_string()));
        self
    }
}

pub struct Session {
    setup: Setup,
    policy: Policy,
    clients: Arc<Clients>,
    failover: Failover,
    /// The delegation token from the user's token file.
    given: OnceCell<Option<String>>,
    /// The one got with a Kerberos ticket. Without it the name node would issue a token for every range.
    issued: Mutex<Option<String>>,
}

struct Failure {
    fault: Fault,
    /// Logging in might help.
    wants_login: bool,
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self { fault, wants_login: false }
    }
}

impl Session {
    pub fn new(setup: &Setup, policy: &Policy, clients: &Arc<Clients>) -> Self {
        Self {
            failover: Failover::new(&setup.nodes),
            setup: setup.clone(),
            policy: policy.clone(),
            clients: clients.clone(),
            given: OnceCell::new(),
            issued: Mutex::default(),
        }
    }

    /// Adds the mode of a new file. The client applies the umask, which the server sets aside under a default ACL.
    pub fn with_mode<'a>(&self, request: Request<'a>, mode: u32) -> Result<Request<'a>> {
        let masked = mode & !umask::of(&self.setup.properties)?;
        Ok(request.with("permission", format!("{masked:o}")).with("unmaskedpermission", format!("{mode:o}")))
    }

    /// The active name node's answer, which is a success or a redirect.
    pub async fn ask(&self, request: &Request<'_>) -> Result<Response> {
        let find = || {
            let setup = self.setup.clone();
            spawn_blocking(move || setup.token().map(login::encode_token))
        };
        let given = self.given.get_or_try_init(find).await?;
        let ask = |index: usize| async move {
            let address = &self.setup.nodes.addresses[index];
            let token = if given.is_some() { given.clone() } else { self.issued.lock().await.clone() };
            match self.ask_node(address, request, token.as_deref()).await {
                Err(failure) if failure.wants_login && given.is_none() && !self.setup.anonymous => {
                    let token = self.log_in(address, token).await?;
                    self.ask_node(address, request, Some(&token)).await
                }
                answer => answer,
            }
            .map_err(|failure| failure.fault)
        };
        self.failover.call(ask).await
    }

    async fn ask_node(&self, address: &str, request: &Request<'_>, token: Option<&str>) -> Result<Response, Failure> {
        let mut url = self.url(address, request)?;
        match token {
            Some(token) => url.query_pairs_mut().append_pair("delegation", token),
            None => url.query_pairs_mut().append_pair("user.name", &self.setup.user),
        };
        send(&self.clients, self.start(request.method.clone(), &url)?).await
    }

    /// Trades the Kerberos ticket for a token, unless another request has replaced `rejected` already.
    async fn log_in(&self, address: &str, rejected: Option<String>) -> Result<String> {
        let mut issued = self.issued.lock().await;
        if let Some(token) = issued.as_ref().filter(|token| Some(*token) != rejected.as_ref()) {
            return Ok(token.clone());
        }
        let url = self.url(address, &Request::new(Method::GET, "/", "GETDELEGATIONTOKEN"))?;
        let ticket = login::negotiate(url.host_str().unwrap_or_default().to_owned()).await?;
        let request = self.start(Method::GET, &url)?.header(header::AUTHORIZATION, ticket);
        let response = send(&self.clients, request).await.map_err(|failure| failure.fault)?;
        Ok(issued.insert(json::token(response).await?).clone())
    }

    fn url(&self, address: &str, request: &Request<'_>) -> Result<Url> {
        let scheme = if self.setup.scheme == "swebhdfs" { "https" } else { "http" };
        let path: Vec<String> = request.path.split('/').map(|name| encode_name(name.as_bytes())).collect();
        Url::parse_with_params(&format!("{scheme}://{address}/webhdfs/v1{}", path.join("/")), &request.parameters)
            .map_err(|error| Fault::other(format!("`{address}` is not a valid address: {error}")))
    }

    fn start(&self, method: Method, url: &Url) -> Result<RequestBuilder> {
        // Hadoop's client ignores the proxy variables too. A proxy's log would hold working delegation tokens.
        let client = self.clients.for_url(url, Route::Direct, None)?;
        // Servers that guard against cross-site requests want this header, with any value.
        Ok(client.request(method, url.clone()).header("X-XSRF-HEADER", "sidefs"))
    }

    /// Where a name node's answer points, if it is a redirect.
    pub fn redirect(&self, response: &Response) -> Result<Option<Url>> {
        if !response.status().is_redirection() {
            return Ok(None);
        }
        let location = response.headers().get(header::LOCATION).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let target = location.and_then(|location| response.url().join(&location).ok());
        let target = target.ok_or_else(|| Fault::other("the server sent an invalid redirect"))?;
        check_redirect(&self.policy, response.url(), &target)?;
        Ok(Some(target))
    }

    /// The target already carries the identity, so it is followed unchanged.
    pub async fn follow(&self, method: Method, target: &Url, content: Option<Chunks>) -> Result<Response> {
        let mut request = self.start(method, target)?;
        if let Some(content) = content {
            let body = reqwest::Body::wrap_stream(content);
            request = request.header(header::CONTENT_TYPE, "application/octet-stream").body(body);
        }
        let response = send(&self.clients, request).await.map_err(|failure| failure.fault)?;
        if response.status().is_redirection() {
            return Err(Fault::other("the server redirected twice, which WebHDFS never does"));
        }
        Ok(response)
    }
}

/// An allowed name node may choose the DataNode that serves the same path, as it does over `hdfs:`: nobody can list
/// every DataNode in the config. Any other target has to be allowed in its own right.
fn check_redirect(policy: &Policy, asked: &Url, target: &Url) -> Result<()> {
    let (from, to) = (asked.scheme(), target.scheme());
    if to != "https" && to != from {
        return Err(Fault::other(format!("the server redirects from `{from}` to `{to}`, which is not safe")));
    }
    if decode_path(asked.path()) == decode_path(target.path()) { Ok(()) } else { policy.check(target) }
}

async fn send(clients: &Clients, request: RequestBuilder) -> Result<Response, Failure> {
    let response = clients.send(request).await?;
    note_activity();
    let (status, load) = (response.status(), Load::of(&response));
    if status.is_success() || status.is_redirection() {
        return Ok(response);
    }
    let token = response.url().query_pairs().find(|(name, _)| name == "delegation").map(|(_, it)| it.into_owned());
    // Nearly every exception comes as 403, a standby's included, so the status decides only where there is none.
    if let Some(remote) = json::exception(response).await {
        let message = remote.message.unwrap_or_default();
        let message = token.map_or_else(|| message.clone(), |token| message.replace(&token, "***"));
        let wants_login = status == StatusCode::UNAUTHORIZED || rejects_token(&remote.exception, &message);
        let fault = load.mark(exception_fault(&remote.exception, &message));
        return Err(Failure { wants_login: wants_login && fault.cause == Cause::Refused, fault });
    }
    let fault = match status.as_u16() {
        401 => no_credentials(&format!("HTTP {status}")),
        403 | 407 => Cause::Refused.fault(format!("the server refused access (HTTP {status})")),
        408 | 429 | 500 | 502..=599 => Cause::Transient.fault(format!("the server failed (HTTP {status})")),
        _ => Fault::other(format!("the server does not speak WebHDFS (HTTP {status})")),
    };
    Err(Failure { fault: load.mark(fault), wants_login: status == StatusCode::UNAUTHORIZED })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_path_on_a_datanode_escapes_the_allowed_prefixes() {
        let url = |text| Url::parse(text).unwrap();
        let policy = Policy { allowed_prefixes: Some(vec![url("swebhdfs://name/data")]), ..Policy::default() };
        let asked = url("https://name:9871/webhdfs/v1/data/a%3Db?op=OPEN");
        let check = |target| check_redirect(&policy, &asked, &url(target));
        assert_eq!(check("https://data:9865/webhdfs/v1/data/a=b?op=OPEN"), Ok(()));
        assert!(check("http://data:9864/webhdfs/v1/data/a=b?op=OPEN").unwrap_err().message.contains("not safe"));
        let fault = check("https://data:9865/elsewhere?delegation=secret").unwrap_err();
        assert!(fault.cause == Cause::Refused && !fault.message.contains("secret"), "{fault}");
    }
}
