//! What is particular to Google's and Azure's stores, against their emulators.

use std::fs;

use reqwest::Method;

use crate::emulators::{ACCOUNT, ACCOUNT_KEY, Emulator};
use crate::s3_mock::{Mock, Reply};
use crate::support::*;

fn emulators() -> impl Iterator<Item = &'static Emulator> {
    Emulator::google().into_iter().chain(Emulator::azure())
}

#[test]
fn odd_names_are_listed_read_and_written() {
    for server in emulators() {
        let (node, names) = (server.node(""), ["a b", "a+b", "50%25", "x#y", "what?", "世界", "a&b=<c>,*~'", "d/e/f"]);
        for name in names {
            server.put("private", &format!("odd +%/{name}"), name);
        }
        let (from, to) = (server.url("private", "odd +%"), server.url("private", "copy +%"));
        node.sh(&format!("sidefs run --files '{from}#in' --output '{to}' -- cp -rL in/. .")).ok();
        let work = node.create(&format!("--files '{to}#copy'"));
        assert_eq!(fs::read_dir(work.join("copy")).unwrap().count(), names.len());
        for name in names {
            assert_eq!(fs::read_to_string(work.join("copy").join(name)).unwrap(), name);
        }
    }
}

#[test]
fn a_place_that_does_not_exist_is_refused_before_the_task_and_a_trial_leaves_nothing() {
    for server in emulators() {
        let node = server.node("");
        let run = |bucket| node.sh(&format!("sidefs run --output {} -- echo ran", server.url(bucket, "trial")));
        assert_eq!(run("absent").exits(125).says(&["Cannot write to", "does not exist"]).stdout, "");
        assert_eq!(run("private").ok(), "ran");
        node.sh(&format!("sidefs run --files {} -- true", server.url("private", "trial/"))).fails(&["does not exist"]);
    }
}

#[test]
fn an_object_that_appears_during_an_upload_is_not_replaced() {
    if !needs(&["strace"]) {
        return;
    }
    for (server, size) in emulators().flat_map(|server| [(server, "1"), (server, "9M")]) {
        let (node, key) = (server.node(""), format!("race-{size}"));
        node.sh(&format!("head -c {size} /dev/zero > $(sidefs container create c)/f")).ok();
        // The command stops when it opens the file for the upload, by which time it has found the name free.
        let mut remove = node.sh(&format!(
            "exec strace -Dfqq -o trace -P $PWD/cache/v1/scratch/c/f -e trace=pread64 \
            -e inject=pread64:signal=STOP:when=1 sidefs container remove c --output {}",
            server.url("private", &key)
        ));
        let mut remove = remove.stderr(fs::File::create(node.path("said")).unwrap()).spawn().unwrap();
        eventually("it reads", || fs::read_to_string(node.path("trace")).is_ok_and(|it| it.contains("stopped by")));
        let url = server.put("private", &format!("{key}/f"), "first");
        eventually("it ends", || {
            signal(remove.id().into(), rustix::process::Signal::CONT);
            remove.try_wait().unwrap().is_some()
        });
        assert!(fs::read_to_string(node.path("said")).unwrap().contains("already exists"), "{url}");
        assert_eq!(node.sh(&format!("sidefs run --files {url} -- cat f")).ok(), "first");
    }
}

#[test]
fn a_google_object_is_read_as_stored_and_by_its_generation() {
    let Some(server) = Emulator::google() else { return };
    let node = server.node("");
    node.sh("seq 1000 | gzip > packed").ok();
    let target = "upload/storage/v1/b/public/o?uploadType=media&name=gzip/f&contentEncoding=gzip";
    server.request(Method::POST, target, &[], &fs::read(node.path("packed")).unwrap());
    node.sh("sidefs run --files gs://public/gzip,gs://public/gzip/f -- sh -c 'cmp f ~/packed && cmp gzip/f f'").ok();

    let headers = server.request(Method::HEAD, "public/gzip/f", &[], b"");
    let generation: u64 = headers["x-goog-generation"].to_str().unwrap().parse().unwrap();
    let run = |generation| {
        node.sh(&format!("sidefs run --files 'gs://public/gzip/f?generation={generation}' -- cmp f ~/packed"))
    };
    run(generation).ok();
    run(generation + 1).fails(&["does not exist"]);
}

#[test]
fn a_google_upload_goes_on_from_what_the_store_kept() {
    let store = Mock::start(|request| match (&*request.method, request.header("content-range")) {
        ("POST", _) => Reply::ok("").with("Location", "http://127.0.0.1:1/elsewhere?upload_id=7"),
        ("PUT", "bytes 0-8388607/9437184") => {
            Reply::ok("").with("X-Http-Status-Code-Override", "308").with("Range", "bytes=0-2097151")
        }
        ("PUT", "bytes 2097152-9437183/9437184") => Reply::ok(""),
        _ => Reply::error(404, "", ""),
    });
    let node = Node::start();
    let mut run = node.sh("sidefs run --output gs://bucket/o -- sh -c 'head -c 9M /dev/zero > f'");
    run.env("STORAGE_EMULATOR_HOST", &store.endpoint).ok();
    assert_eq!(store.seen().iter().filter(|it| it.method == "PUT" && it.target.ends_with("&upload_id=7")).count(), 2);
}

#[test]
fn an_azure_container_is_part_of_a_resources_name_and_no_secret() {
    let Some(server) = Emulator::azure() else { return };
    let (open, closed) = (server.put("public", "same/f", "open"), server.put("private", "same/f", "closed"));
    let node = server.node("");
    let work = node.create(&format!("--files {open}#a,{closed}#b,az://private/same/f#c,abfs://public/same/f#d"));
    for (name, content, visibility) in
        [("a", "open", "public"), ("b", "closed", "private"), ("c", "closed", "private"), ("d", "open", "public")]
    {
        assert_eq!(fs::read_to_string(work.join(name)).unwrap(), content);
        assert_eq!(node.entry(&work, name)["visibility"], visibility);
    }
    assert_eq!(node.entry(&work, "b")["uri"], closed);

    let guarded = server.node(&format!("allowed_prefixes = ['{}']", server.url("public", "")));
    assert_eq!(guarded.sh(&format!("sidefs run --files {} -- cat f", open.replace("abfss", "abfs"))).ok(), "open");
    guarded.sh(&format!("sidefs run --files {closed} -- true")).fails(&["allowed_prefixes"]);
}

#[test]
fn azure_takes_a_key_or_a_signature_from_each_usual_place() {
    let (Some(server), true) = (Emulator::azure(), needs(&["openssl"])) else { return };
    let (node, url) = (Node::start(), server.put("private", "signed/f", "data"));
    let sign = format!(
        "printf '{ACCOUNT}\\nrl\\nb\\nco\\n\\n2100-01-01T00:00:00Z\\n\\n\\n2019-12-12\\n' |
        openssl dgst -sha256 -hmac hidden-account-key -binary | base64 | sed 's/+/%2B/g; s/=/%3D/g'"
    );
    let signature = format!("sv=2019-12-12&ss=b&srt=co&sp=rl&se=2100-01-01T00:00:00Z&sig={}", node.sh(&sign).ok());
    let run = |variables: &str, options: &str| {
        let (endpoint, directory) = (&server.endpoint, url.trim_end_matches("/f"));
        node.sh(&format!(
            "AZURE_STORAGE_SERVICE_ENDPOINT={endpoint} {variables} sidefs run {options} --files {directory} -- cat signed/f"
        ))
    };
    let host = format!("{ACCOUNT}.dfs.core.windows.net");
    for (variables, options) in [
        (format!("AZURE_STORAGE_KEY={ACCOUNT_KEY}"), String::new()),
        (format!("AZURE_STORAGE_SAS_TOKEN='?{signature}'"), String::new()),
        (format!("AZURE_STORAGE_CONNECTION_STRING='SharedAccessSignature={signature}'"), String::new()),
        ("AZURE_STORAGE_KEY=AAAA".to_owned(), format!("-D fs.azure.account.key.{host}={ACCOUNT_KEY}")),
        (String::new(), format!("-D 'fs.azure.sas.fixed.token={signature}'")),
    ] {
        assert_eq!(run(&variables, &options).ok(), "data");
    }
    run("", "").fails(&["unsigned request", "no credentials were found", "az login"]);
    run("AZURE_STORAGE_KEY=AAAA", "").fails(&["the account `sidefs` in `AZURE_STORAGE_KEY`", "403"]);
    let wrong = run(&format!("AZURE_STORAGE_SAS_TOKEN='{signature}hidden'"), "").fails(&["`AZURE_STORAGE_SAS_TOKEN`"]);
    assert!(!wrong.stderr.contains("hidden") && !node.sh("cat cache/v1/node.log").ok().contains("sig="));
    // The key of one account is not tried on another.
    run(&format!("AZURE_STORAGE_CONNECTION_STRING='AccountName=other;AccountKey={ACCOUNT_KEY}'"), "")
        .fails(&["unsigned"]);
}

#[test]
fn an_azure_folder_is_a_directory_and_ciphertext_is_refused() {
    let Some(server) = Emulator::azure() else { return };
    for folder in ["folders", "folders/hollow", "folders/full"] {
        server.put_with("private", folder, &[("x-ms-meta-hdi_isfolder", "true")], b"");
    }
    server.put("private", "folders/full/f", "x");
    let node = server.node("");
    node.sh("sidefs run --output az://private/folders/hollow/new -- true").ok();
    let found =
        node.sh("sidefs run --files az://private/folders -- find folders/ -mindepth 1 -printf '%P %y\\n' | sort");
    assert_eq!({ found }.ok(), "full d\nfull/f f\nhollow d");
    let url = server.put_with("private", "sealed", &[("x-ms-meta-encryptiondata", "{}")], b"x");
    node.sh(&format!("sidefs run --files {url} -- true")).fails(&["client-side encryption"]);
}

#[test]
fn an_azure_listing_goes_on_past_an_empty_page() {
    let store = Mock::start(|request| {
        let blob = |name| format!("<Blob>{name}<Properties><Content-Length>0</Content-Length></Properties></Blob>");
        let (blobs, next) = match request.target.split_once("&marker=").map(|(_, marker)| marker) {
            None => (blob("<Name>d/a</Name>"), "2!x"),
            Some("2%21x") => (String::new(), "3"),
            Some(_) => (blob("<Name Encoded='true'>d%2Fb%20c</Name>"), ""),
        };
        Reply::ok(&format!(
            "\u{feff}<EnumerationResults><Blobs>{blobs}</Blobs><NextMarker>{next}</NextMarker></EnumerationResults>"
        ))
    });
    let node = Node::start();
    let mut run = node.sh("sidefs run --fetch demand --files az://container/d/ -- ls d/");
    assert_eq!(run.env("AZURE_STORAGE_SERVICE_ENDPOINT", format!("{}/account", store.endpoint)).ok(), "a\nb c");
}
