//! Artifacts in a container registry. Each test of logins or tokens has loopback as its whole network.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use serde_json::json;

use crate::oci_registry::{Registry, digest};
use crate::s3_mock::{Mock, Reply};
use crate::support::*;

/// `me:secret`.
const LOGIN: &str = "bWU6c2VjcmV0";

fn config(address: &str, entry: serde_json::Value) -> String {
    json!({"auths": {address: entry}}).to_string()
}

fn cat(uri: &str) -> String {
    format!("sidefs run --files oci://{uri}#f -- cat f")
}

#[test]
fn a_lone_layer_is_a_lazy_file_that_outlives_its_tag() {
    let Some(registry) = Registry::start() else { return };
    let (node, content, name) = (Node::start(), random_bytes(9 << 20, 1), format!("{}/team/model", registry.address));
    let first = registry.push("team/model", "v1", &[("weights.bin", &content)]);
    let workdir = node.create(&format!("--fetch demand --files oci://{name}:v1"));
    node.sh(&format!("sidefs manifest --checksum --files oci://{name}:v1 | tee m.json | grep {}", digest(&content)))
        .ok();
    let fetched = || node.entry(&workdir, "model")["fetched_bytes"].as_u64().unwrap();
    assert_eq!((workdir.join("model").metadata().unwrap().len(), fetched()), (content.len() as u64, 0));
    let mut bytes = [0; 5000];
    File::open(workdir.join("model")).unwrap().read_exact_at(&mut bytes, 5 << 20).unwrap();
    assert!(bytes == content[5 << 20..][..5000] && fetched() < 1 << 20);

    registry.push("team/model", "v1", &[("weights.bin", b"new")]);
    assert_eq!(node.sh(&cat(&format!("{name}:v1"))).ok(), "new");
    assert!(fs::read(workdir.join("model")).unwrap() == content);
    let pinned = node.create(&format!("--files oci://{name}@{}", first["digest"].as_str().unwrap()));
    assert!(fs::read(pinned.join("model")).unwrap() == content);
    node.sh("sidefs run --manifest m.json -- true").exits(125).says(&["the source changed"]);
    node.sh(&cat(&format!("{name}:v2"))).exits(125).says(&["does not exist"]);
    node.sh(&format!("sidefs run --output oci://{name}:out -- true")).exits(125).says(&["cannot be written"]);
}

#[test]
fn several_layers_are_a_directory_whose_parts_can_be_named() {
    let Some(registry) = Registry::start() else { return };
    let (node, uri) = (Node::start(), format!("oci://{}/app:1", registry.address));
    registry.push("app", "1", &[("a.jar", b"1"), ("conf/sub/b c", b"2"), ("conf/empty", b""), ("b.jar", b"3")]);
    let task = "sh -c 'find -L . -type f | sort; cat app/conf/sub/* conf/sub/* one *.jar'";
    let run = format!("sidefs run --files {uri},{uri}/conf,{uri}/conf/sub/b%20c#one --libjars '{uri}/*' -- {task}");
    let names = "a.jar,app/a.jar,app/b.jar,app/conf/empty,app/conf/sub/b c,b.jar,conf/empty,conf/sub/b c,one";
    assert_eq!(node.sh(&run).ok(), names.split(',').map(|name| format!("./{name}\n")).collect::<String>() + "22213");
    let pinned =
        format!("sidefs manifest --checksum --files {uri} > m.json; sidefs run --manifest m.json -- cat app/a.jar");
    assert_eq!(node.sh(&pinned).ok(), "1");
    node.sh(&format!("sidefs run --files {uri}/absent -- true")).exits(125).says(&["has no `absent`"]);
    let log = fs::read_to_string(registry.sandbox.path(&format!("{}.log", registry.address))).unwrap();
    let count = |method: &str| log.matches(&format!("\"{method} /v2/app/manifests/1 ")).count();
    assert!(count("HEAD") > 0, "a manifest that is known is not fetched again: {log}");

    registry.push("app", "lone", &[("only", b"4")]);
    assert_eq!(node.sh(&format!("sidefs run --files oci://{}/app:lone/ -- cat app/only", registry.address)).ok(), "4");
}

#[test]
fn a_layer_is_unpacked_as_an_archive_also_through_its_index() {
    let Some(registry) = Registry::start() else { return };
    let (node, uri) = (Node::start(), format!("oci://{}/env", registry.address));
    node.write("d/big", random_bytes(3 << 20, 2));
    node.sh("tar czf env.tgz d; sidefs index env.tgz").ok();
    let [archive, index] = ["env.tgz", "env.tgz.sidefs"].map(|name| fs::read(node.path(name)).unwrap());
    registry.push("env", "1", &[("env.tgz", &archive)]);
    registry.push("env", "2", &[("env.tgz", &archive), ("env.tgz.sidefs", &index)]);
    for source in [":1", ":2/env.tgz.sidefs"] {
        node.sh(&format!("sidefs run --archives {uri}{source}#e -- diff -r e/d $PWD/d")).ok();
    }
}

#[test]
fn each_kind_of_manifest_is_read_or_refused_by_name() {
    let Some(registry) = Registry::start() else { return };
    let (node, name) = (Node::start(), format!("{}/m", registry.address));
    let choice = |os: &str, architecture: &str| {
        let mut choice = registry.push("m", "part", &[("f", os.as_bytes())]);
        choice["platform"] = json!({"os": os, "architecture": architecture});
        choice
    };
    let choices = [choice("windows", "amd64"), choice("linux", "amd64"), choice("linux", "arm64")];
    for (tag, choices) in [("all", &choices[..]), ("foreign", &choices[..1])] {
        let index =
            json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": choices});
        registry.push_manifest("m", tag, &index);
    }
    assert_eq!(node.sh(&cat(&format!("{name}:all"))).ok(), "linux");

    let layer = |media_type: &str, annotations| {
        let mut layer = registry.push_blob("m", media_type, b"x");
        layer["annotations"] = annotations;
        layer
    };
    let layers = [
        layer("application/vnd.cncf.model.weight.v1.raw", json!({"org.cncf.model.filepath": "raw"})),
        layer("application/vnd.cncf.model.doc.v1.tar", json!({"org.cncf.model.filepath": "doc"})),
        layer("x/y", json!({"org.opencontainers.image.title": "dir", "io.deis.oras.content.unpack": "true"})),
        layer("application/vnd.oci.image.layer.v1.tar+gzip", json!({})),
    ];
    registry.push_layers("m", "model", "application/vnd.cncf.model.config.v1+json", &layers);
    let listed = node.sh(&format!("sidefs run --files oci://{name}:model -- ls m/")).ok();
    assert_eq!(listed, format!("dir.tar.gz\ndoc.tar\nraw\n{}", digest(b"x").replace(':', "-")));

    registry.push_layers(
        "m",
        "image",
        "application/vnd.oci.image.config.v1+json",
        &[layers[3].clone(), layers[3].clone()],
    );
    registry.push("m", "climbs", &[("../up", b"1")]);
    registry.push("m", "clashes", &[("a", b"1"), ("a/b", b"2")]);
    for (tag, cause) in
        [("foreign", "an index"), ("image", "container image"), ("climbs", "`..`"), ("clashes", "claim")]
    {
        node.sh(&cat(&format!("{name}:{tag}"))).exits(125).says(&[cause]);
    }
}

#[test]
fn a_blob_or_manifest_that_is_not_its_digest_is_not_served() {
    let Some(registry) = Registry::start() else { return };
    let (node, name) = (Node::start(), format!("{}/m", registry.address));
    let manifest = registry.push("m", "1", &[("f", b"right")]);
    for (content, cause) in [("wrong", "expected sha256"), ("too long", "instead of 5")] {
        registry.damage(&digest(b"right"), |_| content.into());
        assert_eq!(Node::start().sh(&cat(&format!("{name}:1"))).fails(&[cause]).stdout, "");
    }
    let pinned = manifest["digest"].as_str().unwrap();
    registry.damage(pinned, |text| String::from_utf8(text).unwrap().replace("\"f\"", "\"g\"").into());
    node.sh(&cat(&format!("{name}@{pinned}"))).exits(125).says(&["in its manifest", "expected sha256"]);
}

/// Changes a byte near the start of a stored blob. Doing it again mends the blob.
fn flip(registry: &Registry, blob: &[u8]) {
    registry.damage(&digest(blob), |mut bytes| {
        bytes[2000] ^= 1;
        bytes
    });
}

#[test]
fn a_task_that_reads_a_part_of_a_damaged_blob_fails() {
    let Some(registry) = Registry::start() else { return };
    let (node, name, big) = (Node::start(), format!("oci://{}/m", registry.address), random_bytes(12 << 20, 4));
    node.write("big", &big);
    node.sh("tar cf a.tar big").ok();
    let tar = fs::read(node.path("a.tar")).unwrap();
    registry.push("m", "file", &[("big", &big)]);
    registry.push("m", "layers", &[("big", &big), ("other", &random_bytes(3 << 20, 5))]);
    registry.push("m", "tar", &[("a.tar", &tar)]);
    let run = |option: &str, tag: &str, task: &str| node.sh(&format!("sidefs run {option} {name}:{tag} -- {task}"));
    let cases =
        [("--files", "file", "m", &big), ("--files", "layers", "m/big", &big), ("--archives", "tar", "m/big", &tar)];
    for (option, tag, path, blob) in cases {
        flip(&registry, blob);
        let start = format!("sh -c 'cmp -n 4096 {path} $HOME/big; true'");
        run(option, tag, &start).exits(125).says(&["expected sha256", &digest(blob)["sha256:".len()..]]);
        run(&format!("--fetch eager {option}"), tag, "true").exits(125).says(&["expected sha256"]);
        run("--files", "layers", "cksum m/other").ok();
        flip(&registry, blob);
        run(option, tag, &format!("cmp {path} $HOME/big")).ok();
    }
}

#[test]
fn a_layer_of_a_wrong_size_costs_the_others_nothing() {
    let Some(registry) = Registry::start() else { return };
    let (node, [short, damaged]) = (Node::start(), [4, 5].map(|seed| random_bytes(6 << 20, seed)));
    registry.push("m", "1", &[("short", &short), ("damaged", &damaged), ("sound", b"1")]);
    registry.damage(&digest(&short), |bytes| bytes[..5 << 20].into());
    flip(&registry, &damaged);
    let options = format!("--fetch demand --files oci://{}/m:1", registry.address);
    let [mut first, mut second, mut third] = [(); 3].map(|()| Task::start(&node, None, &options));
    assert!(first.does("head -c 4096 m/damaged") && !second.does("head -c 1 m/short") && third.does("cat m/sound"));
    assert!(!first.does("cat m/damaged"));
    first.fails(&["expected sha256"]);
    second.fails(&["bytes instead of"]);
    third.succeeds_silently();
}

#[test]
fn a_blob_is_checked_also_if_the_registry_ignores_ranges() {
    let right = random_bytes(6 << 20, 4);
    let (node, server) = (Node::start(), Origin::with(Quirks { ignores_ranges: true, ..Quirks::default() }));
    let (blob, layer) =
        (format!("v2/m/blobs/{}", digest(&right)), json!({"digest": digest(&right), "size": right.len()}));
    server.put("v2/m/manifests/1", json!({"layers": [layer]}).to_string());
    server.put(&blob, random_bytes(6 << 20, 5));
    let options = format!("--files {}#f", server.url("m:1").replace("http", "oci"));
    node.sh(&format!("sidefs run {options} -- od -N1 f")).fails(&["expected sha256"]);
    server.put(&blob, &right);
    assert!(fs::read(node.create(&options).join("f")).unwrap() == right);
}

#[test]
fn yarn_and_public_prefixes_find_a_login_by_its_variable() {
    if !private_network() {
        return;
    }
    let Some(mut registry) = Registry::start() else { return };
    ["shared", "closed"].iter().for_each(|name| drop(registry.push(name, "1", &[("f", name.as_bytes())])));
    let (mut sandbox, address) = (Sandbox::new(), registry.serve_with_password(""));
    sandbox.write("logins/config.json", config(&address, json!({"auth": LOGIN})));
    sandbox.environment.push(("DOCKER_CONFIG".into(), sandbox.path("logins").display().to_string()));
    let node = Node::start_in(sandbox, &format!("public_prefixes = ['oci://{address}/shared']"));
    assert_eq!(node.sh(&format!("unset DOCKER_CONFIG; {}", cat(&format!("{address}/shared:1")))).ok(), "shared");
    let closed = cat(&format!("{address}/closed:1"));
    node.sh(&closed.replace("run", "run --visibility public")).exits(125).says(&["cannot be public"]);

    // Only one who has logged in learns that there is no such tag.
    let entry =
        format!("SIDEFS_YARN_ENTRY_0='uri=oci://{address}/closed:2&type=FILE&visibility=PRIVATE&mtime=0&name=f'");
    node.sh(&format!("{entry} sidefs yarn launch --id c --app a --job-user me -- true")).fails(&["does not exist"]);
}

#[test]
fn the_login_comes_from_dockers_files_and_helpers() {
    if !private_network() {
        return;
    }
    let Some(mut registry) = Registry::start() else { return };
    registry.push("m", "1", &[("f", b"private")]);
    let (node, address) = (Node::start(), registry.serve_with_password(""));
    let run = cat(&format!("{address}/m:1"));
    node.sh(&run).exits(125).says(&["no login", "docker login"]);
    node.write(".docker/config.json", config(&address, json!({"auth": "bWU6d3Jvbmc="})));
    node.sh(&run).exits(125).says(&["401", ".docker/config.json"]);
    node.write(".docker/config.json", config(&address, json!({"auth": LOGIN})));
    assert_eq!(node.sh(&run).ok(), "private");
    node.sh(&run.replace("run", "run --visibility public")).exits(125).says(&["cannot be public"]);
    node.sh_as(User::ALICE, &run).exits(125).says(&["no login"]);

    node.sh("mv .docker/config.json podman.json").ok();
    assert_eq!(node.sh(&format!("REGISTRY_AUTH_FILE=podman.json {run}")).ok(), "private");
    let answer = r#"{"Username": "me", "Secret": "secret"}"#;
    node.write("bin/docker-credential-good", format!("#!/bin/sh\n[ $1$(cat) = get{address} ] && echo '{answer}'"));
    node.write("bin/docker-credential-bad", "#!/bin/sh\ncat; echo secret; exit 1");
    node.write("good/config.json", json!({"credHelpers": {&address: "good"}}).to_string());
    node.write("bad/config.json", json!({"credsStore": "bad"}).to_string());
    assert_eq!(node.sh(&format!("chmod +x bin/docker-*; DOCKER_CONFIG=good {run}")).ok(), "private");
    let failed = node.sh(&format!("DOCKER_CONFIG=bad {run}")).exits(125).says(&["docker-credential-bad"]);
    let shown = node.sh("sidefs cache list --json; cat cache/v1/node.log").ok() + &failed.stderr;
    assert!(!shown.contains("secret") && !shown.contains(LOGIN), "{shown}");
    // A broken helper does not stand in the way of what needs no login.
    assert_eq!(node.sh(&format!("DOCKER_CONFIG=bad {}", cat(&format!("{}/m:1", registry.address)))).ok(), "private");
}

#[test]
fn only_what_an_anonymous_token_opens_is_public() {
    if !private_network() {
        return;
    }
    let Some(mut registry) = Registry::start() else { return };
    ["open", "closed"].iter().for_each(|name| drop(registry.push(name, "1", &[("f", name.as_bytes())])));
    let (anyones, mine) = (registry.token(&["open"]), registry.token(&["open", "closed"]));
    let service = Mock::start(move |request| match (&*request.method, request.header("authorization")) {
        ("POST", _) => Reply::ok(&json!({"access_token": mine}).to_string()),
        (_, "") => Reply::ok(&json!({"token": anyones}).to_string()),
        (_, login) if login.ends_with(LOGIN) => Reply::ok(&json!({"token": mine}).to_string()),
        _ => Reply::error(401, "", ""),
    });
    let (node, address) = (Node::start(), registry.serve_with_tokens(&format!("{}/token", service.endpoint)));
    let run = |name: &str| node.sh(&cat(&format!("{address}/{name}:1")));
    run("closed").exits(125).says(&["no login"]);
    node.write(".docker/config.json", config(&address, json!({"auth": LOGIN})));
    assert_eq!([run("closed").ok(), run("open").ok()], ["closed", "open"]);
    for resource in node.resources() {
        assert_eq!(
            resource["visibility"] == "public",
            resource["uri"].as_str().unwrap().contains("/open:"),
            "{resource}"
        );
    }
    assert!(service.seen()[0].target.ends_with("?scope=repository%3Aclosed%3Apull&service=registry"));

    node.write("azure/config.json", config(&address, json!({"identitytoken": "refresh"})));
    assert_eq!(node.sh(&format!("DOCKER_CONFIG=azure {}", cat(&format!("{address}/closed:1")))).ok(), "closed");

    let fenced = Node::with_config(&format!("allowed_prefixes = ['oci://{address}']"));
    let before = service.seen().len();
    fenced.sh(&cat(&format!("{address}/open:1"))).exits(125).says(&["token service", "allowed_prefixes"]);
    assert_eq!(service.seen().len(), before);
}

#[test]
fn a_token_that_has_expired_is_renewed_under_a_running_task() {
    if !private_network() {
        return;
    }
    for status in [401, 403] {
        let (period, realm) = (Arc::new(AtomicU32::new(0)), Arc::new(OnceLock::<String>::new()));
        let (now, named) = (period.clone(), realm.clone());
        let manifest = json!({"layers": [{"digest": digest(b"rows"), "size": 4}]}).to_string();
        let server = Mock::start(move |request| match request.header("authorization") {
            _ if request.target.starts_with("/token") => Reply::ok(&format!(r#"{{"token": "{}"}}"#, now.load(SeqCst))),
            shown if shown == format!("Bearer {}", now.load(SeqCst)) => {
                Reply::ok(if request.target.contains("/blobs/") { "rows" } else { &manifest })
            }
            shown => {
                Reply::error(if shown.is_empty() { 401 } else { status }, "", "").with("WWW-Authenticate", named.wait())
            }
        });
        realm.set(format!("Bearer realm=\"{}/token\"", server.endpoint)).unwrap();
        let node = Node::start();
        let workdir = node.create(&format!("--files {}/m:1", server.endpoint.replace("http", "oci")));
        period.store(1, SeqCst);
        assert_eq!(fs::read(workdir.join("m")).unwrap(), b"rows", "{status}");
    }
}

#[test]
fn blobs_are_followed_to_their_storage_without_the_login_and_only_where_allowed() {
    if !private_network() {
        return;
    }
    let Some(mut registry) = Registry::start() else { return };
    let content = random_bytes(5 << 20, 3);
    registry.push("team/m", "1", &[("f", &content)]);
    let storage = Origin::serving(&registry.sandbox.path("data"), Quirks::default());
    storage.intercept(|request| request.headers.contains_key("authorization").then_some(Trouble::Status(400)));
    let redirect =
        format!("middleware: {{storage: [{{name: redirect, options: {{baseurl: '{}'}}}}]}}", storage.url(""));
    let address = registry.serve_with_password(&redirect);
    let start = |prefixes: &str| {
        let node = Node::with_config(&format!("allowed_prefixes = ['oci://{address}/team/m', {prefixes}]"));
        node.write(".docker/config.json", config(&address, json!({"auth": LOGIN})));
        node
    };
    let fenced = start("");
    fenced.sh(&cat(&format!("{address}/team/m:1"))).fails(&["redirects", "allowed_prefixes"]);
    fenced.sh(&cat(&format!("{address}/team/more:1"))).exits(125).says(&["allowed_prefixes"]);
    assert_eq!(storage.requests(), 0);
    let node = start(&format!("'{}'", storage.url("")));
    assert!(fs::read(node.create(&format!("--files oci://{address}/team/m:1")).join("m")).unwrap() == content);
    assert_eq!(storage.bytes_sent(), content.len() as u64);
}

#[test]
fn only_the_registry_itself_may_name_a_token_service() {
    if !private_network() {
        return;
    }
    let service = Mock::start(|_| Reply::ok(r#"{"token": "x"}"#));
    let challenge = format!("Bearer realm=\"{}\"", service.endpoint);
    let storage = Mock::start(move |_| Reply::error(401, "", "").with("WWW-Authenticate", &challenge));
    let registry = Mock::start(move |_| Reply::error(307, "", "").with("Location", &storage.endpoint));
    let (node, address) = (Node::start(), registry.endpoint.replace("http://", ""));
    node.write(".docker/config.json", config(&address, json!({"auth": LOGIN})));
    node.sh(&cat(&format!("{address}/m:1"))).exits(125).says(&["401"]);
    assert!(service.seen().is_empty());
}

#[test]
fn a_registry_with_tls_is_checked_against_the_trust_store() {
    let Some(mut registry) = Registry::start() else { return };
    registry.push("m", "1", &[("f", b"secure")]);
    let extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    let make = format!("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tests {extensions} -keyout key -out cert");
    registry.sandbox.sh(&make).ok();
    let (node, address) = (Node::start(), registry.serve("", "tls: {certificate: cert, key: key}"));
    let run = cat(&format!("{address}/m:1"));
    node.sh(&run).exits(125).says(&["TLS failed"]);
    assert_eq!(node.sh(&format!("SSL_CERT_FILE={} {run}", registry.sandbox.path("cert").display())).ok(), "secure");
}
