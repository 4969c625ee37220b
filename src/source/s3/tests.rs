//! The parts of the trait that are quicker to check directly than through a node, against the real server.

#[path = "../../../tests/sources/s3_server.rs"]
#[allow(dead_code, reason = "shared with the other tests")]
mod server;

#[path = "../../../tests/sources/s3_mock.rs"]
#[allow(dead_code, reason = "shared with the other tests")]
mod mock;

use self::mock::{Mock, Reply};
use self::server::{ACCESS_KEY, S3Server, SECRET_KEY};
use super::*;
use crate::error::Cause;
use crate::source::{Policy, Settings, Source, Sources};

fn open(endpoint: &str, url: &str, anonymous: bool) -> Arc<dyn Source> {
    let properties = [("endpoint", endpoint), ("access.key", ACCESS_KEY), ("secret.key", SECRET_KEY)];
    let properties = properties.map(|(key, value)| (format!("fs.s3a.{key}"), value.to_owned())).into();
    let (timeout, retry_for) = Default::default();
    let settings =
        Settings { properties, policy: Policy::default(), user: "test".into(), anonymous, timeout, retry_for };
    Sources::new(settings).open(&url.parse().unwrap(), None).unwrap()
}

fn wait<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Runtime::new().unwrap().block_on(work)
}

#[test]
fn files_of_any_size_are_uploaded_whole() {
    let Some(server) = S3Server::get() else { return };
    let (bucket, local) = (server.private(), tempfile::NamedTempFile::new().unwrap());
    for size in [0, 1000, (17 << 20) + 3] {
        let (key, mut bytes) = (format!("upload/a b+{size}"), vec![0; size]);
        fastrand::fill(&mut bytes);
        std::fs::write(&local, &bytes).unwrap();
        wait(open(&server.endpoint, &bucket.url(&key), false).upload(local.path())).unwrap();
        assert!(bucket.get(&key) == bytes, "{size} bytes");
    }
}

#[test]
fn the_anonymous_user_signs_nothing_whatever_keys_it_has() {
    let Some(server) = S3Server::get() else { return };
    server.private().put("anonymous", "x");
    let url = server.private().url("anonymous");
    assert!(wait(open(&server.endpoint, &url, false).probe()).unwrap().private_because.is_some());
    assert_eq!(wait(open(&server.endpoint, &url, true).probe()).unwrap_err().cause, Cause::Refused);
    assert_eq!(wait(open(&server.endpoint, &url, true).location()).unwrap(), server.endpoint);
}

#[test]
fn a_range_past_the_end_of_a_replaced_object_shows_both_versions() {
    let Some(server) = S3Server::get() else { return };
    let (bucket, url) = (server.private(), server.private().url("shrunk"));
    bucket.put("shrunk", "0123456789");
    let version = wait(open(&server.endpoint, &url, false).probe()).unwrap().version;
    bucket.put("shrunk", "01");
    let fault = wait(open(&server.endpoint, &url, false).read(&version, Some(5..8))).err().unwrap();
    assert_eq!(fault.cause, Cause::Changed);
    assert!(fault.message.contains("size 10") && fault.message.contains("size 2"), "{fault}");
}

#[test]
fn an_upload_with_a_failed_part_is_aborted() {
    let mock = Mock::start(|request| match &*request.method {
        "POST" => Reply::ok("<InitiateMultipartUploadResult><UploadId>7</UploadId></InitiateMultipartUploadResult>"),
        "PUT" if request.target.contains("partNumber=2") => Reply::error(503, "SlowDown", ""),
        _ => Reply::object(""),
    });
    let local = tempfile::NamedTempFile::new().unwrap();
    local.as_file().set_len(9 << 20).unwrap();
    let fault = wait(open(&mock.endpoint, "s3://bucket/key", false).upload(local.path())).unwrap_err();
    assert_eq!(fault.cause, Cause::Transient);
    let methods: Vec<_> = mock.seen().into_iter().map(|request| request.method).collect();
    assert_eq!(methods, ["POST", "PUT", "PUT", "DELETE"]);
}
