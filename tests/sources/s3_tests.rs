//! S3, against a real server.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use reqwest::Method;

use crate::s3_server::{ACCESS_KEY, S3Server, SECRET_KEY};
use crate::support::{Node, Run, Sandbox, errno, random_bytes};

/// A node that, like its clients, knows the endpoint and has no keys.
fn start() -> Option<(&'static S3Server, Node)> {
    let (server, mut sandbox) = (S3Server::get()?, Sandbox::new());
    sandbox.environment.extend(server.node_env().into_iter().map(|(name, value)| (name.to_owned(), value)));
    Some((server, Node::start_in(sandbox, "")))
}

fn create_with_keys(server: &S3Server, node: &Node, options: &str) -> PathBuf {
    node.sh(&format!("sidefs container create {options}")).envs(server.env()).ok().into()
}

#[test]
fn an_object_is_read_lazily_and_by_ranges_under_each_scheme() {
    let Some((server, node)) = start() else { return };
    let bytes = random_bytes(20 << 20, 1);
    server.private().put("ranges/big", &bytes);
    for scheme in ["s3", "s3a", "s3n"] {
        let work = create_with_keys(server, &node, &format!("--fetch demand --files {scheme}://private/ranges/big"));
        assert_eq!(node.entry(&work, "big")["fetched_bytes"], 0);
        let mut middle = [0; 100];
        fs::File::open(work.join("big")).unwrap().read_exact_at(&mut middle, 13 << 20).unwrap();
        assert_eq!(middle, bytes[13 << 20..][..100]);
        assert_eq!(node.entry(&work, "big")["state"], "partial");
        assert!(fs::read(work.join("big")).unwrap() == bytes);
    }
}

#[test]
fn only_what_an_unsigned_request_can_read_is_public() {
    let Some((server, node)) = start() else { return };
    let listable = server.create_bucket("listable");
    let policy = r#"{"Version": "2012-10-17", "Statement": [
        {"Effect": "Allow", "Principal": "*", "Action": "s3:ListBucket", "Resource": "arn:aws:s3:::listable"},
        {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::listable/seen/a"}]}"#;
    server.request(Method::PUT, "listable?policy=", policy.as_bytes());
    let cases = [
        (server.public(), "public", "public"),
        (server.private(), "private", "private"),
        (listable, "public", "private"),
    ];
    for (bucket, file, directory) in cases {
        bucket.put("seen/a", "a");
        bucket.put("seen/b", "b");
        let work = create_with_keys(server, &node, &format!("--files {},{}", bucket.url("seen/a"), bucket.url("seen")));
        assert_eq!(node.entry(&work, "a")["visibility"], file);
        assert_eq!(node.entry(&work, "seen")["visibility"], directory);
        assert_eq!(fs::read(work.join("seen/b")).unwrap(), b"b");
    }
    assert_eq!(node.sh("sidefs run --files s3://public/seen/a -- cat a").ok(), "a");
    node.sh("sidefs run --files s3://private/seen/a -- true").fails(&["403", "no credentials were found"]);
    let mut demanded = node.sh("sidefs run --visibility public --files s3://listable/seen -- true");
    demanded.envs(server.env()).fails(&["`seen/b` cannot be read without credentials"]);
}

#[test]
fn a_prefix_is_a_directory_with_its_markers_and_odd_keys() {
    let Some((server, node)) = start() else { return };
    let bucket = server.private();
    let names = ["a b", "a+b", "50%25", "x#y", "what?", "世界", "a&b=<c>,*~'", "back\\slash", "sub dir/deep/f"];
    for name in names {
        bucket.put(&format!("odd +%/{name}"), name);
    }
    for empty in ["odd +%/", "odd +%/hollow/", "odd +%/zero", "odd +%-neighbour"] {
        bucket.put(empty, "");
    }
    let work = create_with_keys(server, &node, &format!("--files '{}#d'", bucket.url("odd +%")));
    assert_eq!(fs::read_dir(work.join("d")).unwrap().count(), names.len() + 2);
    assert_eq!(fs::read_dir(work.join("d/hollow")).unwrap().count(), 0);
    assert_eq!(fs::read(work.join("d/zero")).unwrap(), b"");
    for name in names {
        assert_eq!(fs::read_to_string(work.join("d").join(name)).unwrap(), name);
        let alone = create_with_keys(server, &node, &format!("--files '{}#f'", bucket.url(&format!("odd +%/{name}"))));
        assert_eq!(fs::read_to_string(alone.join("f")).unwrap(), name);
    }
}

#[test]
fn a_uri_that_cannot_name_its_object_never_gives_another() {
    let Some((server, node)) = start() else { return };
    server.public().put("exact/a", "a");
    for (uri, words) in [
        ("s3://public/exact//a", "is not supported"),
        ("s3://public//exact/a", "is not supported"),
        ("s3://public/exact/b%2F..%2Fa", "is not supported"),
        ("s3://public/exact/a%0A#a", "is not supported"),
        ("s3://public/exact/a/", "does not exist"),
        ("s3://public/exact/a?b=1", "%3F"),
        ("s3://id:hidden@public/exact/a", "cannot hold credentials"),
        ("s3:///exact/a", "name of a bucket"),
        ("s3://public/exact/none", "does not exist"),
    ] {
        let outcome = node.sidefs(["container", "create", "--files", uri]).fails(&[words]);
        assert!(!outcome.stderr.contains("hidden"), "{outcome:?}");
    }
    node.sh("sidefs container create --files s3://absent/a").envs(server.env()).fails(&["bucket does not exist"]);
}

#[test]
fn a_listing_of_several_pages_is_whole() {
    let Some((server, node)) = start() else { return };
    std::thread::scope(|scope| {
        for part in 0..4 {
            scope.spawn(move || (0..255).for_each(|n| server.private().put(&format!("pages/{part} +{n}"), "x")));
        }
    });
    let work = create_with_keys(server, &node, "--fetch demand --files s3://private/pages/");
    assert_eq!(fs::read_dir(work.join("pages")).unwrap().count(), 1020);
    assert_eq!(fs::read(work.join("pages/3 +99")).unwrap(), b"x");
}

#[test]
fn a_wildcard_takes_the_names_directly_under_a_prefix() {
    let Some((server, node)) = start() else { return };
    for key in ["a b.jar", "c.jar", "notes", "sub/d.jar"] {
        server.public().put(&format!("wild/{key}"), key);
    }
    assert_eq!(node.sh("sidefs run --files 's3://public/wild/*.jar' -- ls").ok(), "a b.jar\nc.jar");
    assert_eq!(node.sh("sidefs run --files 's3://public/wild/*' -- cat notes sub/d.jar").ok(), "notessub/d.jar");
}

#[test]
fn a_replaced_or_deleted_object_is_stale_and_a_new_container_sees_the_new_one() {
    let Some((server, node)) = start() else { return };
    let bucket = server.public();
    for key in ["stale/a", "stale/gone", "stale/d/f"] {
        bucket.put(key, "old");
    }
    let options = "--files s3://public/stale/a,s3://public/stale/d";
    let old = node.create(&format!("{options},s3://public/stale/gone"));
    bucket.put("stale/a", "new");
    bucket.put("stale/d/f", "new");
    bucket.delete("stale/gone");
    for name in ["a", "gone", "d/f"] {
        assert_eq!(errno(fs::read(old.join(name))), libc::ESTALE, "{name}");
    }
    assert_eq!(node.sh(&format!("sidefs run {options} -- cat a d/f")).ok(), "newnew");
}

#[test]
fn a_bucket_that_keeps_versions_serves_the_pinned_one_or_the_one_that_is_named() {
    let Some((server, node)) = start() else { return };
    let bucket = server.create_bucket("versioned");
    let enabled = b"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
    server.request(Method::PUT, "versioned?versioning=", enabled);
    let put = |key: &str, content: &[u8]| {
        let headers = server.request_with(Method::PUT, &format!("versioned/{key}"), &[], content).0;
        format!("{key}?versionId={}", headers["x-amz-version-id"].to_str().unwrap())
    };
    let [first, _, purged, _] = ["replaced", "deleted", "purged", "d/f"].map(|key| put(key, b"old"));
    let urls = ["replaced", "deleted", "purged", "d"].map(|key| bucket.url(key));
    let work = create_with_keys(server, &node, &format!("--fetch demand --files {}", urls.join(",")));
    ["replaced", "purged", "d/f"].into_iter().for_each(|key| bucket.put(key, "old"));
    bucket.put("replaced", "n");
    bucket.delete("deleted");
    server.request(Method::DELETE, &format!("versioned/{purged}"), b"");
    for name in ["replaced", "deleted", "d/f"] {
        assert_eq!(fs::read(work.join(name)).unwrap(), b"old", "{name}");
    }
    assert_eq!(errno(fs::read(work.join("purged"))), libc::ESTALE);
    assert!(node.entry(&work, "purged")["error"].to_string().contains("version id"));

    let with_keys = |script: String| node.sh(&script).envs(server.env()).run();
    let both = format!("'s3://versioned/{first}#a,s3://versioned/replaced#b'");
    let read = with_keys(format!("sidefs manifest --files {both} > m.json; sidefs run --manifest m.json -- cat a b"));
    assert_eq!(read.stdout, "oldn", "{read:?}");
    with_keys(format!("sidefs run --files 's3://versioned/{purged}' -- true")).says(&["does not exist"]);
    with_keys(format!("sidefs run --output 's3://versioned/{first}' -- true")).says(&["names a version"]);
}

#[test]
fn a_pin_in_milliseconds_matches_the_stores_seconds() {
    let Some((server, node)) = start() else { return };
    server.public().put("pinned", "one");
    let mut manifest = node.sh("sidefs manifest --files s3://public/pinned").json();
    let mtime = manifest["resources"][0]["mtime_ms"].as_i64().unwrap();
    for (offset, code) in [(1000, 125), (999, 0)] {
        manifest["resources"][0]["mtime_ms"] = (mtime + offset).into();
        node.write("manifest.json", manifest.to_string());
        node.sh("sidefs run --manifest manifest.json -- cat pinned").exits(code);
    }
}

#[test]
fn keys_come_from_the_chosen_profile() {
    let Some((server, node)) = start() else { return };
    server.private().put("profiled", "x");
    let keys = format!("aws_access_key_id = {ACCESS_KEY}\r\naws_secret_access_key = {SECRET_KEY} # mine\r\n");
    let wrong = format!("aws_access_key_id = {ACCESS_KEY}\r\naws_secret_access_key = hidden\r\n");
    node.write(".aws/credentials", format!("\u{feff}[work]\r\n; a comment\r\n{keys}[default]\r\n{wrong}"));
    let run =
        |profile| node.sh(&format!("AWS_PROFILE={profile} sidefs run --files s3://private/profiled -- cat profiled"));
    assert_eq!(run("work").ok(), "x");
    assert!(!run("").fails(&["profile `default` (key `...test`)", "SignatureDoesNotMatch"]).stderr.contains("hidden"));
    run("typo").fails(&["profile `typo` does not exist"]);
}

#[test]
fn hadoops_properties_win_and_a_buckets_own_win_over_those() {
    let Some((server, node)) = start() else { return };
    server.private().put("s3a", "x");
    let address = server.endpoint.trim_start_matches("http://");
    let run = |more: &str| {
        node.sh(&format!(
            "AWS_ENDPOINT_URL=http://127.0.0.1:1 sidefs run -D fs.s3a.endpoint={address} \
             -D fs.s3a.connection.ssl.enabled=false -D fs.s3a.access.key={ACCESS_KEY} -D fs.s3a.secret.key=wrong \
             {more} --files s3a://private/s3a -- cat s3a"
        ))
    };
    let own = format!("-D fs.s3a.bucket.private.secret.key={SECRET_KEY}");
    run("").fails(&["`fs.s3a` properties", "403"]);
    assert_eq!(run(&own).ok(), "x");
    let anonymous = "-D fs.s3a.aws.credentials.provider=org.apache.hadoop.fs.s3a.AnonymousAWSCredentialsProvider";
    run(&format!("{own} {anonymous}")).fails(&["is anonymous"]);
}
