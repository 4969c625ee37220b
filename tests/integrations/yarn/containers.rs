//! What one container sees, and what becomes of its resources.

use super::cluster::{Cluster, JOB_USER, NODE_MANAGER};
use super::master::{Launch, Resource};
use super::on_cluster;
use super::task::Task;
use crate::support::Run;

fn archive(cluster: &Cluster, path: &str) -> String {
    cluster.node.sh("mkdir -p tree/d; echo member > tree/d/f; tar -czf tree.tgz -C tree d").ok();
    cluster.upload(&cluster.node.path("tree.tgz"), path)
}

#[test]
fn a_container_starts_with_nothing_fetched_despite_the_listing_in_its_launch_script() {
    on_cluster(|cluster| {
        let file = Resource::file("f", &cluster.put("/lazy/lazy.txt", "text\n"));
        let task = Task::new(
            cluster,
            "pause; cat f t/d/f",
            &[file, Resource::archive("t", &archive(cluster, "/lazy/lazy.tgz"))],
        );
        let application = cluster.master.submit(JOB_USER);
        let container = task.run_until_paused(&application);

        let listing = cluster.node_manager_path(&format!("logs/{}/{}/directory.info", application.id, container.id));
        assert!(std::fs::read_to_string(listing).unwrap().contains("find -L"));
        let entries = cluster.node.sidefs(["ls", "--json", &container.id]).json();
        assert_eq!(entries.as_array().unwrap().len(), 2);
        for entry in entries.as_array().unwrap() {
            assert!(entry["state"] == "lazy" && entry["visibility"] == "public", "{entry}");
        }
        task.resume();
        container.exits(0, &[]);
        assert_eq!(task.output(), "text\nmember\n");
        assert!(!cluster.localized_by_yarn().contains("lazy."));
    });
}

#[test]
fn a_container_sees_what_it_would_without_sidefs() {
    on_cluster(|cluster| {
        for name in ["one.jar", ".hidden", "sub/two.txt"] {
            cluster.put(&format!("/same/wild/{name}"), name);
            cluster.put(&format!("/same/dir/{name}"), name);
        }
        cluster.put("/same/web.txt", "web");
        cluster.node.sh("mkdir -p z/d; echo zipped > z/d/f; cd z; zip -qr ../z.zip d").ok();
        let resources = [
            Resource::file("deep/er/file", &cluster.put("/same/a b%20*.txt", "odd")),
            Resource::file("packed", &archive(cluster, "/same/packed.tgz")),
            Resource::archive("tree", &archive(cluster, "/same/TREE.TGZ")),
            Resource::archive("zip", &cluster.upload(&cluster.node.path("z.zip"), "/same/z.zip")),
            Resource::archive("other-suffix", &archive(cluster, "/same/tree.gz")),
            Resource::file("wild/*", "hdfs://mini/same/wild"),
            Resource::archive("dir", "hdfs://mini/same/dir"),
            Resource::file("local", &cluster.node.write("local.txt", "local")),
            Resource::file("job.xml", &cluster.put("/same/job.xml", "left")),
            Resource::file("excluded", &cluster.put("/excluded/e.txt", "left")),
            Resource::file("viewfs", "viewfs://view/same/web.txt"),
        ];
        let script =
            "find -L . -type f -executable ! -name '*.sh' ! -name 'container_tokens' | sort | xargs -d '\\n' cksum
            env | cut -d = -f 1 | grep -vx SIDEFS_YARN | sort";
        let application = cluster.master.submit(JOB_USER);
        let served = Task::new(cluster, script, &resources).run(&application);
        assert_eq!(cluster.node.resources().len(), resources.len() - 3);
        for name in ["deep/er/file", "tree/d/f", "other-suffix", ".hidden", "sub/two.txt", "dir/one.jar", "viewfs"] {
            assert!(served.contains(&format!(" ./{name}\n")), "{name} is missing from {served}");
        }
        assert_eq!(served, Task::new(cluster, script, &resources).without_sidefs().run(&application));
    });
}

#[test]
fn hostile_names_stay_text() {
    on_cluster(|cluster| {
        let name = "$(touch ran) `touch ran` \"; touch ran; \" '\\ {{PWD}} <LOG_DIR> &name=x+%41\n世界";
        let uri = cluster.put("/hostile/$(touch ran)`touch ran`\"'{{PWD}}", "safe");
        let task = Task::new(cluster, "test ! -e ran && cat ./\\$* && printf %s \\$*", &[Resource::file(name, &uri)]);
        assert_eq!(task.run(&cluster.master.submit(JOB_USER)), format!("safe{name}"));
    });
}

#[test]
fn the_command_its_status_and_its_signals_are_unchanged() {
    on_cluster(|cluster| {
        let file = [Resource::file("f", &cluster.put("/command/f", "x"))];
        let application = cluster.master.submit(JOB_USER);
        let quoting = r#"printf '[%s]' 'a  b' \"c  d\" \$0 $USER {{USER}} >&2; exit 7"#;
        for launch in [Launch::new(quoting, &file), Launch::new(quoting, &file).without_sidefs()] {
            application.start(&launch).exits(7, &["prelaunch.err :\n[a  b][c  d][/bin/bash][alice][alice]"]);
        }
        application.start(&Task::new(cluster, "kill -SEGV $$", &file).launch).exits(139, &[]);

        let script = "trap 'echo term' TERM; pause; sleep 1 & wait; sleep 1 & wait; cat f";
        let task = Task::new(cluster, script, &file);
        task.run_until_paused(&application).stop();
        cluster.wait_until("the task is signalled", || !task.output().is_empty());
        task.resume();
        cluster.wait_until("the container is released", || cluster.node.containers().is_empty());
        assert_eq!(task.output(), "term\nx");
    });
}

#[test]
fn a_source_that_differs_from_its_pin_fails_the_container_with_both_versions() {
    on_cluster(|cluster| {
        let stale = Resource { mtime: Some(1234), ..Resource::file("f", &cluster.put("/pin/f", "x")) };
        let words = ["hdfs://mini/pin/f", "the source changed: expected [mtime 1234 ", "found [mtime "];
        cluster.master.submit(JOB_USER).start(&Launch::new("true", &[stale])).exits(125, &words);
    });
}

#[test]
fn a_swallowed_error_fails_the_container() {
    on_cluster(|cluster| {
        let application = cluster.master.submit(JOB_USER);
        let file = [Resource::file("f", &cluster.put("/swallowed/f", "old"))];
        // The task is stopped before it can report a wrong result, even if the reader is an orphan.
        for script in ["pause; cat f; echo done", "pause; (setsid sh -c 'sleep 1; cat f; echo done' &); sleep 1000"] {
            let task = Task::new(cluster, script, &file);
            let container = task.run_until_paused(&application);
            cluster.put("/swallowed/f", "newer");
            task.resume();
            container.exits(125, &["Failed to fetch `f` from `hdfs://mini/swallowed/f`", "the source changed"]);
            assert_eq!(task.output(), "");
        }

        let mut eager = Task::new(cluster, "pause; cat f", &file);
        eager.launch = eager.launch.with("SIDEFS_FETCH", "eager");
        let container = eager.run_until_paused(&application);
        cluster.put("/swallowed/f", "newest");
        eager.resume();
        container.exits(0, &[]);
        assert_eq!(eager.output(), "newer");
    });
}

#[test]
fn private_resources_are_read_as_the_user_of_the_job_and_cached_for_each() {
    on_cluster(|cluster| {
        let private = |name: &str, uri: &str| Resource { visibility: "PRIVATE", ..Resource::file(name, uri) };
        let shared =
            [private("own", &cluster.put("/users/own", "x")), Resource::file("all", &cluster.put("/users/all", "x"))];
        let (alice, bob) = (cluster.master.submit("alice"), cluster.master.submit("bob"));
        let paths =
            |application| Task::new(cluster, "cat own all > /dev/null && readlink own all", &shared).run(application);
        let (first, second) = (paths(&alice), paths(&bob));
        assert!(
            first.contains("/files/users/mail~alice/") && second.contains("/files/users/mail~bob/"),
            "{first}{second}"
        );
        assert_eq!(first.lines().last(), second.lines().last());
        assert_eq!(first, paths(&cluster.master.submit("alice")));
        assert_eq!(cluster.node.resources().len(), 3);

        let secret = Launch::new("cat secret", &[private("secret", &cluster.put("/users/secret", "x"))]);
        cluster.hdfs.run(&["chown", "/users/secret", "alice"]);
        cluster.hdfs.make_private("/users/secret");
        alice.start(&secret).exits(0, &[]);
        bob.start(&secret).exits(125, &["/users/secret", "user=bob"]);
        cluster.node.sh_as(NODE_MANAGER, "sidefs container create --user daemon").fails(&["only root and"]);
    });
}

#[test]
fn each_container_brings_its_token_file_and_needs_no_other() {
    on_cluster(|cluster| {
        let file = [Resource { visibility: "PRIVATE", ..Resource::file("f", &cluster.put("/tokens/f", "text")) }];
        let application = cluster.master.submit(JOB_USER);
        let tasks = ["pause", "pause; cat f"].map(|script| Task::new(cluster, script, &file));
        let [first, second] = tasks.each_ref().map(|task| task.run_until_paused(&application));
        let record = std::fs::read_to_string(cluster.node.path("cache/v1/containers").join(&first.id)).unwrap();
        let tokens = format!("local/usercache/alice/appcache/{}/{}/container_tokens", application.id, first.id);
        let tokens = cluster.node_manager_path(&tokens);
        assert!(tokens.exists() && record.contains(&format!(r#""HADOOP_TOKEN_FILE_LOCATION":{tokens:?}"#)), "{record}");

        tasks[0].resume();
        cluster.wait_until("YARN deletes the first one's tokens", || !tokens.exists());
        tasks[1].resume();
        second.exits(0, &[]);
        assert_eq!(tasks[1].output(), "text");
    });
}

#[test]
fn a_killed_container_is_released_and_a_finished_application_deleted() {
    on_cluster(|cluster| {
        let own = Resource { visibility: "APPLICATION", ..Resource::file("own", &cluster.put("/release/own", "x")) };
        let resources = [own, Resource::file("all", &cluster.put("/release/all", "x"))];
        let application = cluster.master.submit(JOB_USER);
        let task = Task::new(cluster, "trap '' TERM; cat own all; pause", &resources);
        let container = task.run_until_paused(&application);
        let references =
            || cluster.node.resources().iter().map(|it| it["references"].as_u64().unwrap()).collect::<Vec<_>>();
        assert_eq!(references(), [1, 1]);

        container.stop();
        cluster.wait_until("the container is released", || references() == [0, 0]);
        assert!(cluster.node.resources().iter().any(|resource| resource["app"] == *application.id));
        cluster.master.finish_all();
        cluster.wait_until("the application's resource is deleted", || references() == [0]);
        assert_eq!(cluster.node.resources()[0]["visibility"], "public");
        assert!(cluster.node.containers().is_empty());
    });
}

#[test]
fn an_upgraded_container_keeps_the_resources_that_are_not_replaced() {
    on_cluster(|cluster| {
        let file = |name: &str, text: &str| Resource::file(name, &cluster.put(&format!("/upgrade/{text}"), text));
        let application = cluster.master.submit(JOB_USER);
        let container =
            Task::new(cluster, "pause", &[file("a", "kept"), file("b", "old")]).run_until_paused(&application);
        let next = Task::new(cluster, "cat a b", &[file("b", "new")]);
        container.upgrade(&next.launch);
        container.exits(0, &[]);
        assert_eq!(next.output(), "keptnew");
    });
}
