//! Web servers that answer a stranger with something other than the file.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::s3_mock::{Mock, Reply, Request};
use crate::support::*;

/// `me:secret`.
const LOGIN: &str = "Basic bWU6c2VjcmV0";
const NETRC: &str = "machine 127.0.0.1 login me password secret\n";
const FORM: &str = "<!DOCTYPE html>\n<form><input name=user><INPUT name=word type=\"password\"></form>";

fn page(body: &str) -> Reply {
    Reply::ok(body).with("Content-Type", "text/html; charset=utf-8")
}

fn redirect(location: &str) -> Reply {
    Reply::error(302, "", "").with("Location", location)
}

/// Each path turns a stranger away in its own manner.
fn to_a_stranger(request: &Request) -> Reply {
    match &*request.target {
        "/hidden.csv" => Reply::error(404, "", ""),
        "/forbidden.csv" => Reply::error(403, "", ""),
        "/moved.csv" => redirect("/users/sign_in?next=token"),
        "/portal.csv" => redirect("/welcome"),
        "/welcome" => page("<script src=app.js></script>"),
        _ => page(FORM),
    }
}

fn cat(node: &Node, server: &Mock, name: &str) -> std::process::Command {
    node.sh(&format!("sidefs run --files {}/{name}#f -- cat f", server.endpoint))
}

#[test]
fn the_netrc_login_is_used_however_a_stranger_is_turned_away() {
    let node = Node::start();
    let server = Mock::start(|request| match request.header("authorization") {
        LOGIN => Reply::object("rows"),
        _ if request.target == "/open.csv" => Reply::object("rows"),
        _ => to_a_stranger(request),
    });
    node.write(".netrc", NETRC);
    for name in ["hidden.csv", "forbidden.csv", "moved.csv", "portal.csv", "inline.csv", "inline.html"] {
        assert_eq!(cat(&node, &server, name).ok(), "rows", "{name}");
    }
    assert!(node.resources().iter().all(|resource| resource["visibility"] == "private"));
    node.sh(&format!("sidefs run --visibility public --files {}/open.csv -- cat open.csv", server.endpoint)).ok();
}

#[test]
fn a_sign_in_page_is_never_served_as_the_file() {
    let (node, server) = (Node::start(), Mock::start(to_a_stranger));
    for netrc in ["", NETRC] {
        node.write(".netrc", netrc);
        for name in ["moved.csv", "portal.csv", "inline.csv", "download?id=1"] {
            let outcome = cat(&node, &server, name).exits(125).says(&["sign-in page", "netrc"]);
            assert!(outcome.stdout.is_empty() && !outcome.stderr.contains("token"), "{outcome:?}");
        }
    }
}

#[test]
fn a_session_that_ends_before_the_first_read_is_a_refusal() {
    let (node, ended) = (Node::start(), Arc::new(AtomicBool::new(false)));
    let flag = ended.clone();
    // As long as the page and with no validator, so that no version tells them apart.
    let data = "x".repeat(FORM.len());
    let server = Mock::start(move |request| if flag.load(SeqCst) { to_a_stranger(request) } else { Reply::ok(&data) });
    let workdir = node.create(&format!("--files {0}/moved.csv,{0}/inline.csv", server.endpoint));
    ended.store(true, SeqCst);
    for name in ["moved.csv", "inline.csv"] {
        assert_eq!(errno(fs::read(workdir.join(name))), libc::EACCES, "{name}");
    }
}

#[test]
fn pages_that_are_asked_for_and_data_that_is_labelled_as_a_page_are_served() {
    let server = Mock::start(|request| match &*request.target {
        "/export.csv" => page("a,b"),
        "/docs" => redirect("/docs/"),
        "/docs/" => page("<p>docs"),
        "/latest" => redirect("/blob"),
        "/blob" => page(FORM).with("Content-Disposition", "attachment; filename=form.html"),
        _ => page(FORM),
    });
    let node = Node::start();
    for (name, content) in [("export.csv", "a,b"), ("docs", "<p>docs"), ("latest", FORM), ("form.html", FORM)] {
        assert_eq!(cat(&node, &server, name).ok(), content);
    }
}

#[test]
fn an_etag_that_only_repeats_a_fresh_time_is_no_validator() {
    let (node, rewritten, now) = (Node::start(), Arc::new(AtomicBool::new(false)), SystemTime::now());
    let (flag, date) = (rewritten.clone(), httpdate::fmt_http_date(now));
    // As nginx makes it.
    let etag = format!("\"{:x}-3\"", now.duration_since(UNIX_EPOCH).unwrap().as_secs());
    let server = Mock::start(move |_| {
        let reply = Reply::ok(if flag.load(SeqCst) { "two" } else { "one" });
        reply.with("ETag", &etag).with("Last-Modified", &date).with("Date", &date)
    });
    assert_eq!(cat(&node, &server, "f").ok(), "one");
    rewritten.store(true, SeqCst);
    assert_eq!(cat(&node, &server, "f").ok(), "two");
}

#[test]
fn a_netrc_password_is_a_bearer_token_if_the_server_asks_for_one_or_there_is_no_login() {
    let server = Mock::start(|request| match (request.header("authorization"), &*request.target) {
        ("Bearer secret", "/asks" | "/silent") | (LOGIN, "/either") => Reply::object("rows"),
        (_, "/silent") => Reply::error(404, "", ""),
        (_, "/either") => Reply::error(401, "", "").with("WWW-Authenticate", "Bearer realm=\"x\", Basic realm=\"x\""),
        ("", _) => Reply::error(401, "", "").with("WWW-Authenticate", "Bearer realm=\"x\""),
        _ => Reply::error(400, "", ""),
    });
    let node = Node::start();
    for (netrc, name) in [(NETRC, "asks"), (NETRC, "either"), ("machine 127.0.0.1 password secret", "silent")] {
        node.write(".netrc", netrc);
        assert_eq!(cat(&node, &server, name).ok(), "rows", "{name}");
    }
    assert!(node.resources().iter().all(|resource| resource["visibility"] == "private"));
}

#[test]
fn a_basic_login_works_at_a_server_that_asks_only_for_a_token() {
    // The second is `:secret`.
    let server = Mock::start(|request| match request.header("authorization") {
        LOGIN | "Basic OnNlY3JldA==" => Reply::object("rows"),
        _ => Reply::error(401, "", "").with("WWW-Authenticate", "Bearer realm=\"x\""),
    });
    let node = Node::start();
    let url = server.endpoint.replace("//", "//:secret@");
    assert_eq!(node.sh(&format!("sidefs run --files {url}/f -- cat f")).ok(), "rows");
    node.write(".netrc", NETRC);
    assert_eq!(cat(&node, &server, "f").ok(), "rows");
}

#[test]
fn a_token_is_tried_after_a_bare_refusal_and_its_own_failure_does_not_hide_that() {
    let server = Mock::start(|request| match (request.header("authorization"), &*request.target) {
        ("Bearer secret", "/token") => Reply::object("rows"),
        ("Bearer secret", _) => Reply::error(400, "", ""),
        _ => Reply::error(403, "", ""),
    });
    let node = Node::start();
    node.write(".netrc", NETRC);
    assert_eq!(cat(&node, &server, "token").ok(), "rows");
    cat(&node, &server, "closed").exits(125).says(&["403"]);
}

#[test]
fn the_default_entry_goes_only_to_the_declared_origin_when_that_asks() {
    let (node, elsewhere) = (Node::start(), Mock::start(|_| Reply::error(401, "", "")));
    let target = format!("{}/f", elsewhere.endpoint);
    let server = Mock::start(move |request| match request.header("authorization") {
        _ if request.target == "/away" => redirect(&target),
        LOGIN => Reply::object("rows"),
        _ if request.target == "/mistyped" => Reply::error(404, "", ""),
        _ => Reply::error(401, "", ""),
    });
    node.write(".netrc", "default login me password secret");
    cat(&node, &server, "mistyped").exits(125).says(&["404"]);
    assert_eq!(cat(&node, &server, "f").ok(), "rows");
    cat(&node, &server, "away").exits(125).says(&["401"]);
    // The 401 was another origin's, so the declared one has not asked either.
    let mut asked = server.seen().into_iter().filter(|request| request.target == "/away").chain(elsewhere.seen());
    assert!(asked.all(|request| request.header("authorization").is_empty()));
}

#[test]
fn the_default_entry_is_kept_from_a_proxy_that_could_read_it() {
    let (node, server) = (Node::start(), Mock::start(|_| Reply::error(401, "", "")));
    let proxy = Mock::start(|_| Reply::error(401, "", ""));
    node.write(".netrc", "default login me password secret");
    for name in ["http_proxy", "ALL_PROXY"] {
        cat(&node, &server, "f").env(name, &proxy.endpoint).exits(125).says(&["401", "no login"]);
    }
    assert!(!proxy.seen().is_empty() && proxy.seen().iter().all(|request| request.header("authorization").is_empty()));
}

#[test]
fn a_refusal_names_the_login_that_was_tried_but_does_not_show_it() {
    let (node, server) = (Node::start(), Mock::start(|_| Reply::error(401, "", "")));
    for (netrc, words) in [("", "no login"), (NETRC, "the entry `127.0.0.1` of"), ("secret", "malformed")] {
        node.write(".netrc", netrc);
        assert!(!cat(&node, &server, "f").exits(125).says(&[words]).stderr.contains("secret"));
    }
}

/// As NASA's Earthdata does it: the portal sends strangers to another host, which takes the login and sends them back.
#[test]
fn single_sign_on_is_followed_with_its_cookies() {
    let provider = Mock::start(|request| match (request.header("authorization"), request.header("cookie")) {
        (LOGIN, "") => redirect(&format!("{}/callback?code=1", request.target.split_once('=').unwrap().1)),
        _ => Reply::error(401, "", ""),
    });
    let (authorize, session) = (provider.endpoint.replace("127.0.0.1", "localhost"), Arc::new(AtomicU32::new(0)));
    let current = session.clone();
    let portal = Mock::start(move |request| {
        let (cookies, session) = (request.header("cookie"), format!("session={}", current.load(SeqCst)));
        match &*request.target {
            "/callback?code=1" if cookies.contains("state=1") => redirect("/f").with("Set-Cookie", &session),
            "/f" if cookies.contains(&session) && request.header("authorization").is_empty() => Reply::object("rows"),
            _ => redirect(&format!("{authorize}/authorize?back=http://{}", request.header("host")))
                .with("Set-Cookie", "state=1; Path=/; HttpOnly"),
        }
    });
    let node = Node::start();
    node.write(".netrc", NETRC.replace("127.0.0.1", "localhost"));
    let workdir = node.create(&format!("--files {}/f", portal.endpoint));
    session.store(1, SeqCst);
    assert_eq!(fs::read(workdir.join("f")).unwrap(), b"rows");
    assert_eq!(node.entry(&workdir, "f")["visibility"], "private");
    // Once to create the container, and once more since that session had ended.
    assert_eq!(provider.seen().iter().filter(|request| request.header("authorization") == LOGIN).count(), 2);
}

#[test]
fn a_cookie_that_one_url_sets_does_not_open_another() {
    let server = Mock::start(|request| match (&*request.target, request.header("cookie")) {
        ("/invitation", _) => redirect("/f").with("Set-Cookie", "guest=1"),
        (_, "guest=1") => Reply::object("rows"),
        _ => Reply::error(403, "", ""),
    });
    let node = Node::start();
    assert_eq!(cat(&node, &server, "invitation").ok(), "rows");
    cat(&node, &server, "f").exits(125).says(&["403"]);
}

#[test]
fn a_file_that_is_being_prepared_and_a_used_up_rate_limit_are_waited_for() {
    for busy in [202, 403] {
        let requests = AtomicU32::new(0);
        let server = Mock::start(move |request| match request.method == "GET" && requests.fetch_add(1, SeqCst) == 0 {
            true => Reply::error(busy, "", "").with("X-RateLimit-Remaining", "0").with("X-RateLimit-Reset", "1"),
            false => Reply::object("rows"),
        });
        assert_eq!(cat(&Node::with_config("retry_for = '30s'"), &server, "f").ok(), "rows", "{busy}");
    }
}

#[test]
fn a_comma_in_a_query_is_part_of_the_url() {
    let (node, server) = (Node::start(), Mock::start(|request| Reply::object(&request.target)));
    node.write("local", " and more");
    let run = format!("sidefs run --files '{}/rows?columns=a,b#f,local' -- cat f local", server.endpoint);
    assert_eq!(node.sh(&run).ok(), "/rows?columns=a,b and more");
}
