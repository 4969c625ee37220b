//! A hub on loopback that answers as the real one does: large files by a signed redirect to another server, small ones
//! by a redirect of its own, and listings in pages. Every name of a repository leads to its one repository.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::{Origin, Quirks, Request, Sandbox, Trouble};

/// It has transformers and the hub's own client.
pub const PYTHON: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/test-servers/transformers/bin/python");
pub const TOKEN: &str = "hf_mocksecret";
/// A file of at least this size is a large one, which lies in the store. So is one whose name ends in `.lfs`.
const LARGE_BYTES: usize = 1 << 20;
const PAGE_ENTRIES: usize = 3;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Access {
    #[default]
    Open,
    /// Anyone may list it, and files need the token.
    Gated,
    Private,
    /// As on a mirror that asks for the token, although the repository says that it is open.
    GuardedFiles,
}

#[derive(Clone)]
struct File {
    hash: String,
    size: usize,
    /// Present for a small file.
    content: Option<Vec<u8>>,
}

#[derive(Default)]
pub struct State {
    pub access: Access,
    /// So many more requests to the hub get 429, with a limit that ends in two seconds.
    pub throttled: u32,
    /// The store takes only URLs with this signature.
    pub signature: u32,
    /// As a mirror that knows only `main`, it sends that whatever commit is asked for.
    pub ignores_commits: bool,
    /// The targets of the requests to the hub.
    pub asked: Vec<String>,
    pub asked_with_a_token: Vec<String>,
    /// Its redirect to a large file does not state the size.
    pub leaves_description_to_store: bool,
    pub store_saw_a_token: bool,
    commits: HashMap<String, BTreeMap<String, File>>,
    branches: HashMap<String, String>,
}

pub struct Hub {
    pub origin: Origin,
    /// It has each large file under its SHA-256.
    pub store: Origin,
    state: Arc<Mutex<State>>,
}

pub fn sha256(content: &[u8]) -> String {
    hex::encode(Sha256::digest(content))
}

impl Hub {
    pub fn start() -> Self {
        Self::with(Quirks::default())
    }

    pub fn with(quirks: Quirks) -> Self {
        let hub = Self { origin: Origin::with(quirks), store: Origin::with(quirks), state: Arc::default() };
        let (state, own, store) = (hub.state.clone(), hub.origin.url(""), hub.store_url());
        hub.origin.intercept(move |request| Some(Trouble::Raw(state.lock().answer(request, &own, &store))));
        let state = hub.state.clone();
        hub.store.intercept(move |request| {
            let mut state = state.lock();
            state.store_saw_a_token |= request.headers.contains_key("authorization");
            (!request.target.ends_with(&format!("?signature={}", state.signature))).then_some(Trouble::Status(403))
        });
        hub
    }

    /// `huggingface_hub` takes any port of the hub's host for the hub, so the store goes by another name.
    pub fn store_url(&self) -> String {
        self.store.url("").replace("127.0.0.1", "localhost")
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// A sandbox whose node and commands use this hub.
    pub fn sandbox(&self) -> Sandbox {
        let mut sandbox = Sandbox::new();
        sandbox.environment.push(("HF_ENDPOINT".into(), self.origin.url("")));
        sandbox
    }

    /// Moves `branch` to a new commit that has just these files, and returns that.
    pub fn commit(&self, branch: &str, files: &[(&str, &[u8])]) -> String {
        let file = |(path, content): &(&str, &[u8])| {
            let (mut hash, is_large) = (sha256(content), content.len() >= LARGE_BYTES || path.ends_with(".lfs"));
            if is_large {
                self.store.put(&hash, content);
            } else {
                hash.truncate(40);
            }
            (path.to_string(), File { hash, size: content.len(), content: (!is_large).then(|| content.to_vec()) })
        };
        let (files, mut state) = (files.iter().map(file).collect(), self.state());
        let commit = sha256(&state.commits.len().to_le_bytes())[..40].to_owned();
        state.commits.insert(commit.clone(), files);
        state.branches.insert(branch.to_owned(), commit.clone());
        commit
    }
}

fn response(request: &Request, status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
    [head.as_bytes(), if request.is_get { body } else { b"" }].concat()
}

impl State {
    fn answer(&mut self, request: &Request, own: &str, store: &str) -> Vec<u8> {
        self.asked.push(request.target.clone());
        self.asked_with_a_token.extend(request.headers.get("authorization").map(|_| request.target.clone()));
        let error = |status, code: &str| response(request, status, &format!("X-Error-Code: {code}\r\n"), b"");
        if self.throttled > 0 {
            self.throttled -= 1;
            return response(request, 429, "RateLimit: \"api\";r=0;t=2\r\n", b"");
        }
        let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
        let parts: Vec<_> = path.split('/').map(|part| percent_decode_str(part).decode_utf8_lossy()).collect();
        let Some(at) = parts.iter().position(|part| ["revision", "tree", "resolve"].contains(&&**part)) else {
            return error(404, "EntryNotFound");
        };
        let (action, revision, name) = (&*parts[at], &*parts[at + 1], parts[at + 2..].join("/"));
        let has_token = request.headers.get("authorization") == Some(&format!("Bearer {TOKEN}"));
        match self.access {
            Access::Private if !has_token => return error(401, "RepoNotFound"),
            Access::Gated if !has_token && action == "resolve" => return error(401, "GatedRepo"),
            Access::GuardedFiles if !has_token && action == "resolve" => return response(request, 403, "", b""),
            _ => {}
        }
        let revision = if self.ignores_commits { "main" } else { revision };
        let commit = self.branches.get(revision).map_or(revision, String::as_str);
        let Some(files) = self.commits.get(commit) else { return error(404, "RevisionNotFound") };
        if action == "revision" {
            let gated = if self.access == Access::Gated { json!("manual") } else { json!(false) };
            let siblings: Vec<Value> = files.keys().map(|name| json!({"rfilename": name})).collect();
            let private = self.access == Access::Private;
            let info = json!({"id": "o/m", "sha": commit, "private": private, "gated": gated, "siblings": siblings});
            return response(request, 200, "", info.to_string().as_bytes());
        }
        if action == "tree" {
            let entries = tree(files, &name, query.to_lowercase().contains("recursive=true"));
            let (query, cursor) =
                query.split_once("&cursor=").map_or((query, 0), |(query, at)| (query, at.parse().unwrap()));
            let (next, mut link) = (entries.len().min(cursor + PAGE_ENTRIES), String::new());
            if next < entries.len() {
                link = format!("Link: <{own}{}?{query}&cursor={next}>; rel=\"next\"\r\n", &path[1..]);
            }
            let page = response(request, 200, &link, json!(entries[cursor..next]).to_string().as_bytes());
            return if entries.is_empty() { error(404, "EntryNotFound") } else { page };
        }
        let Some(File { hash, size, content }) = files.get(&name) else { return error(404, "EntryNotFound") };
        let about = format!("X-Repo-Commit: {commit}\r\nX-Linked-Etag: \"{hash}\"\r\n");
        match content {
            None => {
                let location = format!("{store}{hash}?signature={}", self.signature);
                let size =
                    if self.leaves_description_to_store { String::new() } else { format!("X-Linked-Size: {size}\r\n") };
                response(request, 302, &format!("{about}{size}Location: {location}\r\n"), b"Found")
            }
            Some(_) if query.is_empty() => {
                response(request, 307, &format!("{about}Location: {path}?cached\r\n"), b"Moved")
            }
            Some(content) => {
                let mut headers = format!("X-Repo-Commit: {commit}\r\nETag: \"{hash}\"\r\n");
                let range =
                    request.headers.get("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
                let Some((first, last)) = range else { return response(request, 200, &headers, content) };
                headers += &format!("Content-Range: bytes {first}-{last}/{size}\r\n");
                response(request, 206, &headers, &content[first.parse().unwrap()..=last.parse().unwrap()])
            }
        }
    }
}

fn tree(files: &BTreeMap<String, File>, directory: &str, is_recursive: bool) -> Vec<Value> {
    let prefix = if directory.is_empty() { String::new() } else { format!("{directory}/") };
    let is_shown = |path: &str| path.strip_prefix(&prefix).is_some_and(|rest| is_recursive || !rest.contains('/'));
    let directories: BTreeSet<&str> =
        files.keys().flat_map(|path| path.match_indices('/').map(|(end, _)| &path[..end])).collect();
    let directories =
        directories.into_iter().map(|path| json!({"type": "directory", "oid": "0", "size": 0, "path": path}));
    let files = files.iter().map(|(path, File { hash, size, content })| match content {
        Some(_) => json!({"type": "file", "oid": hash, "size": size, "path": path}),
        None => {
            let large = json!({"oid": hash, "size": size, "pointerSize": 133});
            json!({"type": "file", "oid": hash[..40], "size": size, "path": path, "lfs": large})
        }
    });
    directories.chain(files).filter(|entry| is_shown(entry["path"].as_str().unwrap())).collect()
}
