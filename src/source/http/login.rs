//! The logins that a web server can be sent, and the ways in which it asks for them.

use std::io::Read;
use std::path::{Path, PathBuf};

use http_auth::ChallengeRef;
use reqwest::{RequestBuilder, Response, StatusCode, header};
use url::Url;

use crate::error::printable;
use crate::resource::decode_path;
use crate::user_files;

/// Not `Debug`: either part may be a secret.
pub struct Login {
    user: String,
    password: String,
    /// Where it came from, for a refusal to name.
    pub description: String,
}

impl Login {
    pub fn in_url(url: &Url) -> Option<Self> {
        let decoded = |part: &str| String::from_utf8_lossy(&decode_path(part)).into_owned();
        (!url.username().is_empty() || url.password().is_some()).then(|| Self {
            user: decoded(url.username()),
            password: decoded(url.password().unwrap_or_default()),
            description: "the login in the URL".into(),
        })
    }

    /// The host's own entry, or else the `default` entry if that may be used. The file is read each time, since it may
    /// be renewed.
    pub fn in_netrc(url: &Url, may_use_default: bool) -> Option<Self> {
        let (path, host) = (netrc_path()?, url.host_str()?.trim_matches(['[', ']']));
        let entries = read_netrc(&path)?.hosts;
        let entry = |wanted: &str| entries.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
        let (name, entry) = entry(host).or_else(|| entry("default").filter(|_| may_use_default))?;
        let description = format!("the entry `{name}` of `{}`", printable(&path.to_string_lossy()));
        Some(Self { user: entry.login.clone(), password: entry.password.clone(), description })
    }

    /// A password with no user is likely a token.
    pub fn may_be_token(&self) -> bool {
        self.user.is_empty()
    }

    pub fn add_to(&self, request: RequestBuilder, as_token: bool) -> RequestBuilder {
        match as_token {
            true => request.bearer_auth(if self.password.is_empty() { &self.user } else { &self.password }),
            false => request.basic_auth(&self.user, Some(&self.password)),
        }
    }
}

fn netrc_path() -> Option<PathBuf> {
    let in_home = || Some(PathBuf::from(std::env::var_os("HOME")?).join(".netrc"));
    std::env::var_os("NETRC").map(PathBuf::from).or_else(in_home)
}

fn read_netrc(path: &Path) -> Option<netrc::Netrc> {
    let mut bytes = Vec::new();
    user_files::open(path).ok()?.read_to_end(&mut bytes).ok()?;
    String::from_utf8_lossy(&bytes).parse().ok()
}

/// Describes a request that had no login. The parser's own message is left out, since it may quote a password.
pub fn describe_none() -> String {
    match netrc_path().filter(|path| user_files::may_exist(path) && read_netrc(path).is_none()) {
        Some(path) => format!("no login, since `{}` is unreadable or malformed", printable(&path.to_string_lossy())),
        None => "no login".into(),
    }
}

/// How a 401 asks for credentials of this scheme, if it does.
pub fn challenge<'a>(response: &'a Response, scheme: &str) -> Option<ChallengeRef<'a>> {
    let values = response.headers().get_all(header::WWW_AUTHENTICATE).into_iter();
    let mut offered = values.filter_map(|value| value.to_str().ok()).flat_map(|value| {
        // A server that breaks the grammar has still named its scheme.
        let bare = || ChallengeRef::new(value.split(' ').next().unwrap_or_default());
        http_auth::parse_challenges(value).unwrap_or_else(|_| vec![bare()])
    });
    offered.find(|it| response.status() == StatusCode::UNAUTHORIZED && it.scheme.eq_ignore_ascii_case(scheme))
}
