//! Every kind of message from a worker, as a lie. A test in `worker::vetting` fails if one is missing from this file.

use super::*;

const RUN: &str = "sidefs run --files f -- cat f";

fn staged(start: u64, end: u64) -> Value {
    json!({"Staged": {"start": start, "end": end}})
}

fn proven(start: u64, end: u64) -> Value {
    json!({"Proven": piece(start, end)})
}

/// Writes more than was asked for, so that only `events` decide what comes of the fetch.
fn fetch_with(job: &Job, events: &[Value]) {
    job.files[0].write_all_at(&MADE_UP.repeat(2), 0).unwrap();
    events.iter().for_each(|event| job.report(event.clone()));
    job.succeed(json!("Done"));
}

#[test]
fn a_well_formed_event_in_the_wrong_job_fails_only_that_job() {
    let Some(scene) = Scene::new("") else { return };
    let range = json!({"start": 0, "end": 1});
    let questions = [
        json!({"Need": range}),
        json!({"Expect": range}),
        json!({"NeedFrom": 0}),
        json!({"Reserve": 1}),
        json!({"Pace": 1}),
        json!({"Memory": 1}),
    ];
    let header = json!({
        "archive_path": [102], "archive_size": 7, "table_bytes": 1, "table_digest": vec![0; 32], "windows_bytes": 0,
    });
    let outcomes = [
        json!("Done"),
        json!({"Located": ""}),
        json!({"Children": {"version": version(0), "names": []}}),
        json!({"Digest": "0".repeat(64)}),
        json!({"Filled": piece(0, 1)}),
        json!("NoRanges"),
        json!({"IndexHeader": header}),
        json!({"Extracted": []}),
    ];
    let events = [json!("Answered"), json!({"Wrote": piece(0, 1)}), proven(0, 1), staged(0, 1)]
        .into_iter()
        .chain(questions.map(|question| json!({"Ask": question})))
        .chain(outcomes.map(|outcome| json!({"Done": {"Ok": outcome}})));
    let lie = Arc::new(Mutex::new(Value::Null));
    let told = lie.clone();
    let mock = scene.mock("Probe", move |job| {
        job.report(told.lock().clone());
        play_along(job);
    });
    for event in events {
        *lie.lock() = event;
        scene.node.sh_as(LIAR, RUN).fails(&[MISFIT]);
    }
    drop(mock);
    scene.refuses("sidefs run --files '*' -- true", MISFIT, "Children", |job| {
        job.succeed(
            json!({"Probed": [{"version": version(0), "validated": true, "ranges": true, "listing": null}, ""]}),
        );
    });
}

#[test]
fn lies_about_a_fetchs_progress_fail_only_the_liars_reads() {
    let Some(scene) = Scene::new("") else { return };
    let lies = [
        vec![json!("Answered"), json!("Answered"), proven(0, 7)],
        vec![proven(0, 8)],
        vec![proven(0, 0), proven(0, 7)],
        vec![proven(3, 7), proven(0, 3)],
        vec![proven(0, 3), proven(0, 7)],
        vec![staged(0, 8), proven(0, 7)],
        vec![staged(3, 7), proven(0, 7)],
        vec![proven(0, 3), staged(0, 7), proven(3, 7)],
        vec![proven(0, 3), staged(3, 1), proven(3, 7)],
    ];
    for events in lies {
        scene.refuses(RUN, MISFIT, "Fetch", move |job| fetch_with(job, &events));
    }
    scene.refuses(RUN, MISFIT, "Fetch", |job| {
        // It has not written these bytes.
        job.report(staged(0, 7));
        job.fail("gave up");
    });
    scene.refuses(RUN, "gave up", "Fetch", |job| {
        job.files[0].write_all_at(MADE_UP, 0).unwrap();
        job.flood(staged(0, 7), 20);
        job.fail("gave up");
    });
    // A request for the whole cannot meet a source that ignores ranges.
    scene.refuses(RUN, MISFIT, "Fetch", |job| job.succeed(json!("NoRanges")));
}

#[test]
fn a_made_up_proof_reaches_only_the_liar_and_replaces_no_digest() {
    let Some(scene) = Scene::new("") else { return };
    let (node, url) = (&scene.node, scene.origin.put("f", "genuine"));
    let pinned = json!({"uri": url, "sha256": "0".repeat(64), "visibility": "private"});
    node.write("pinned.json", json!({"version": 1, "resources": [pinned]}).to_string());
    let _mock = Mock::start(node, LIAR, |job| match job.kind.as_str() {
        "Fetch" => fetch_with(&job, &[json!("Answered"), staged(0, 5), proven(0, 7)]),
        "Digest" => job.succeed(json!({"Digest": "1".repeat(64)})),
        _ => play_along(&job),
    });
    let read = |user, visibility: &str| {
        node.sh_as(user, &format!("sidefs run --visibility {visibility} --files {url} -- cat f")).ok()
    };
    assert_eq!(read(LIAR, "private").as_bytes(), MADE_UP);
    assert_eq!([read(NEIGHBOUR, "private"), read(NEIGHBOUR, "public")], ["genuine"; 2]);
    node.sh_as(LIAR, "sidefs run --manifest ../pinned.json -- cat f").fails(&["expected sha256"]);
}

#[test]
fn messages_about_no_running_job_change_nothing() {
    let Some(scene) = Scene::new("") else { return };
    let mut ended: Option<Job> = None;
    let _mock = Mock::start(&scene.node, LIAR, move |job| {
        for event in [proven(0, u64::MAX), json!({"Ask": {"Memory": u64::MAX}}), json!({"Done": {"Ok": "Done"}})] {
            job.say(json!({"Event": {"id": u64::MAX, "event": event}}));
        }
        (0..1000).for_each(|_| job.say(json!("Heartbeat")));
        (0..1000).for_each(|origin| job.say(json!({"ShutOut": origin})));
        if let Some(fetch) = ended.take_if(|_| job.kind == "Probe") {
            fetch.files[0].write_all_at(b"changed", 0).unwrap();
            [staged(0, 7), proven(0, 7)].into_iter().for_each(|event| fetch.report(event));
            fetch.fail("too late");
        }
        play_along(&job);
        if job.kind == "Fetch" {
            ended = Some(job);
        }
    });
    for _ in 0..2 {
        assert_eq!(scene.node.sh_as(LIAR, RUN).ok().as_bytes(), MADE_UP);
    }
    assert_eq!(std::fs::read(&scene.node.cache_files(".raw")[0]).unwrap(), MADE_UP);
    scene.assert_unharmed();
}

#[test]
fn a_worker_that_speaks_for_the_server_is_replaced() {
    let Some(scene) = Scene::new("") else { return };
    let mock = scene.mock("Children", |job| job.report(json!("Breach")));
    assert_eq!(scene.node.sh_as(LIAR, "sidefs run --files '*' -- ls").ok(), "f");
    eventually("the server hangs up", || mock.source.was_dismissed());
    scene.assert_unharmed();
}
