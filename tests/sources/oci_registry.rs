//! A real container registry on loopback, and artifacts as `oras push` makes them.

use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Stdio};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::*;

const PROGRAM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/test-servers/registry");
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
/// `me:secret`.
const PASSWORDS: &str = "me:$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW";

/// The storage, with a server that lets anyone read and write it. Further servers can guard the same storage.
pub struct Registry {
    pub sandbox: Sandbox,
    pub address: String,
    servers: Vec<Child>,
}

impl Registry {
    pub fn start() -> Option<Self> {
        if !Path::new(PROGRAM).exists() {
            skip("it needs the container registry; `scripts/install-registry` installs it");
            return None;
        }
        let mut registry = Self { sandbox: Sandbox::new(), address: String::new(), servers: Vec::new() };
        registry.address = registry.serve("", "");
        needs(&["curl", "openssl"]).then_some(registry)
    }

    /// Starts a server with further lines in its config and in the `http` section of that. Returns its address.
    pub fn serve(&mut self, config: &str, http: &str) -> String {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let storage = format!("storage: {{filesystem: {{rootdirectory: {}}}}}", self.sandbox.path("data").display());
        self.sandbox
            .write(&address, format!("version: 0.1\n{storage}\n{config}\nhttp:\n  addr: {address}\n  {http}\n"));
        // Its input closes when the test ends, however that happens.
        let script = format!("'{PROGRAM}' serve ./{address} &> {address}.log & read -r _ || kill -KILL $!");
        self.servers.push(self.sandbox.sh(&script).stdin(Stdio::piped()).spawn().unwrap());
        eventually("the registry listens", || TcpStream::connect(&address).is_ok());
        address
    }

    /// A server that wants the login `me:secret`, and has further lines in its config.
    pub fn serve_with_password(&mut self, config: &str) -> String {
        self.sandbox.write("passwords", PASSWORDS);
        self.serve(&format!("auth: {{htpasswd: {{realm: tests, path: passwords}}}}\n{config}"), "")
    }

    /// A server that wants tokens from `realm`, as [`Self::token`] makes them.
    pub fn serve_with_tokens(&mut self, realm: &str) -> String {
        let token = format!("realm: '{realm}', service: registry, issuer: tests, rootcertbundle: signer.pem");
        self.token(&[]);
        self.serve(&format!("auth: {{token: {{{token}}}}}"), "")
    }

    /// A token for pulling from these repositories.
    pub fn token(&self, names: &[&str]) -> String {
        let make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tests -keyout signer.key -out signer.pem";
        let certificate =
            self.sandbox.sh(&format!("[ -e signer.pem ] || {make}; grep -v ^- signer.pem | tr -d '\\n'")).ok();
        let access: Vec<_> =
            names.iter().map(|name| json!({"type": "repository", "name": name, "actions": ["pull"]})).collect();
        let claims = json!({"iss": "tests", "aud": "registry", "exp": u32::MAX, "access": access});
        let parts = [json!({"typ": "JWT", "alg": "RS256", "x5c": [certificate]}), claims];
        let signed = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let signature =
            self.sandbox.sh(&format!("printf {signed} | openssl dgst -sha256 -sign signer.key | base64 -w0")).ok();
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(STANDARD.decode(signature).unwrap()))
    }

    /// Returns its descriptor.
    pub fn push_blob(&self, name: &str, media_type: &str, content: &[u8]) -> Value {
        self.sandbox.write("upload", content);
        let start = format!("curl -fsS -X POST -w '%header{{location}}' {}/v2/{name}/blobs/uploads/", self.address);
        let finish = format!("curl -fsS -T upload \"$({start})&digest={}\"", digest(content));
        self.sandbox.sh(&finish).ok();
        json!({"mediaType": media_type, "digest": digest(content), "size": content.len()})
    }

    /// Returns its descriptor.
    pub fn push_manifest(&self, name: &str, tag: &str, manifest: &Value) -> Value {
        let (media_type, text) = (manifest["mediaType"].as_str().unwrap(), manifest.to_string());
        self.sandbox.write("upload", &text);
        let url = format!("{}/v2/{name}/manifests/{tag}", self.address);
        self.sandbox.sh(&format!("curl -fsS -T upload -H 'Content-Type: {media_type}' {url}")).ok();
        json!({"mediaType": media_type, "digest": digest(text.as_bytes()), "size": text.len()})
    }

    pub fn push_layers(&self, name: &str, tag: &str, config_type: &str, layers: &[Value]) -> Value {
        let config = self.push_blob(name, config_type, b"{}");
        self.push_manifest(
            name,
            tag,
            &json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}),
        )
    }

    /// Pushes a layer for each title and content. Returns the manifest's descriptor.
    pub fn push(&self, name: &str, tag: &str, files: &[(&str, &[u8])]) -> Value {
        let layer = |(title, content): &(&str, &[u8])| {
            let mut layer = self.push_blob(name, "application/vnd.oci.image.layer.v1.tar", content);
            layer["annotations"] = json!({"org.opencontainers.image.title": title});
            layer
        };
        self.push_layers(name, tag, "application/vnd.oci.empty.v1+json", &files.iter().map(layer).collect::<Vec<_>>())
    }

    /// Changes a stored blob behind the registry's back.
    pub fn damage(&self, digest: &str, change: impl FnOnce(Vec<u8>) -> Vec<u8>) {
        let hex = &digest["sha256:".len()..];
        let path = self.sandbox.path(&format!("data/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]));
        std::fs::write(&path, change(std::fs::read(&path).unwrap())).unwrap();
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.servers.iter_mut().for_each(|server| drop(server.wait()));
    }
}

pub fn digest(content: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(content)))
}
