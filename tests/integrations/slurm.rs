//! Jobs on a real Slurm.

mod cluster;

use self::cluster::{Cluster, USER};
use crate::support::*;

#[test]
fn every_task_gets_the_entries_as_its_user_and_they_are_released() {
    let Some(cluster) = Cluster::start() else { return };
    let url = cluster.origin.put("data", "12345");
    cluster.origin.intercept(|request| {
        // user:secret
        let known = request.headers.get("authorization").is_some_and(|value| value == "Basic dXNlcjpzZWNyZXQ=");
        (!known).then_some(Trouble::Status(401))
    });
    let job = r#"#!/bin/sh -e
        cat "$SIDEFS_WORKDIR/tree/own"; ls
        srun -n 8 sh -c 'cd "$SIDEFS_WORKDIR"; echo $SLURMD_NODENAME $(stat -c %U .; cat data tree/own)' | sort
        srun -n 2 -N 2 sh -c 'readlink "$SIDEFS_WORKDIR/data" | grep -o "apps/.*/slurm-$SLURM_JOB_ID"'"#;
    cluster.login.write("job", job);
    let prepare = "umask 077; echo mine > own; tar cf own.tar own; rm own
        echo 'machine 127.0.0.1 login user password secret' > logins";
    cluster.sh(prepare).ok();
    let resources = format!("--files {url} --archives own.tar#tree --visibility application");
    let id = cluster.with(&resources, "sbatch --parsable -N 2 -n 8 -o job.out ../job").env("NETRC", "logins").ok();
    cluster.assert_released();

    let (user, listing) = (USER.0, "job.out\nlogins\nown.tar");
    let tasks = ["n0", "n1"].map(|node| format!("{node} {user} 12345mine\n").repeat(4)).concat();
    let apps = format!("apps/{user}/slurm-{id}\n").repeat(2);
    assert_eq!(cluster.sh("cat job.out; ls -A").ok(), format!("mine\n{listing}\n{tasks}{apps}{listing}"));
}

#[test]
fn srun_arrays_and_steps_share_one_copy_on_each_node() {
    let Some(cluster) = Cluster::start() else { return };
    let (data, other) = (cluster.origin.put("data", "12345\n"), cluster.origin.put("other", "step\n"));
    let (files, read) = (format!("--files {data}"), "cat $SIDEFS_WORKDIR/data");
    assert_eq!(cluster.with(&files, &format!("srun -N 2 -n 8 sh -c '{read}'")).ok(), ["12345"; 8].join("\n"));
    let sent = cluster.origin.bytes_sent();
    assert_eq!(sent, 2 * 6);

    let array = format!("sbatch --array 1-4 -o array-%a.out --wrap '{read}; basename $SIDEFS_WORKDIR'");
    cluster.with(&files, &array).ok();
    cluster.assert_released();
    assert_eq!(cluster.sh("cat array-* | grep -c ^12345; grep -h ^slurm- array-* | sort -u | wc -l").ok(), "4\n4");
    assert_eq!(cluster.origin.bytes_sent(), sent);

    let step = format!("SIDEFS_MANIFEST=$(sidefs manifest --files {other}#data) srun sh -c '{read}'; {read}");
    cluster.login.write("job", format!("#!/bin/sh\n{step}"));
    cluster.with(&files, "sbatch -N 2 -o steps.out ../job").ok();
    cluster.assert_released();
    assert_eq!(cluster.sh("cat steps.out").ok(), "step\nstep\n12345");
}

#[test]
fn a_bad_request_fails_its_job_with_the_cause_and_drains_no_node() {
    let Some(cluster) = Cluster::start() else { return };
    let files = format!("--files {}", cluster.origin.put("gone", "x"));
    let manifest = cluster.sh(&format!("sidefs manifest {files}")).ok();
    std::fs::remove_file(cluster.origin.path("gone")).unwrap();
    let id = cluster.sh("sbatch --parsable -o job.out --wrap 'touch ran'").env("SIDEFS_MANIFEST", manifest).ok();
    cluster.settle();
    assert!(cluster.sh(&format!("scontrol show job {id}")).ok().contains("JobState=FAILED"));
    cluster.sh("cat job.out >&2").exits(0).says(&["/gone`", "404"]);

    let secret = cluster.login.write("secret", "root's");
    let of_root = cluster.login.sh(&format!("chmod 600 secret; sidefs manifest --files {secret}")).ok();
    let unpinned = format!(r#"{{"version": 1, "resources": [{{"uri": "{}"}}]}}"#, cluster.origin.put("loose", "x"));
    let requests = [
        (of_root.as_str(), "ermission denied"),
        (&unpinned, "is not pinned"),
        ("", "is empty"),
        ("$(touch ran); `touch ran`", "is not a manifest"),
        ("{\"version\": 1", "invalid `SIDEFS_MANIFEST`"),
    ];
    for (manifest, cause) in requests {
        cluster.sh("srun touch ran >&2").env("SIDEFS_MANIFEST", manifest).exits(1).says(&[cause]);
    }
    cluster.assert_released();
    assert_eq!(cluster.sh("ls -A").ok(), "job.out");
}

#[test]
fn a_task_that_swallows_a_failed_read_is_stopped_and_its_neighbours_are_not() {
    let Some(cluster) = Cluster::start() else { return };
    let files = format!("--files {},{}", cluster.origin.put("bad", "x"), cluster.origin.put("good", "good\n"));
    cluster.origin.intercept(|request| (request.is_get && request.target == "/bad").then_some(Trouble::Status(403)));
    let cause = ["Failed to fetch `bad`", "403", "sidefs is stopping the task"];
    for reader in ["cat $SIDEFS_WORKDIR/bad", "(setsid sh -c \"sleep 1; cat $SIDEFS_WORKDIR/bad\" &); sleep 100"] {
        let task = format!("if [ $SLURM_PROCID = 0 ]; then {reader}; else sleep 2; fi; cat $SIDEFS_WORKDIR/good");
        // Without control groups, an orphan that has left its session could be any task's.
        let (tasks, survivors) = if reader.contains("setsid") { (1, "") } else { (2, "good\n") };
        let outcome = cluster.with(&files, &format!("srun -w n0 -n {tasks} sh -c '{task}'")).fails(&cause);
        assert_eq!(outcome.stdout, survivors);
    }

    cluster.login.write(
        "job",
        "#!/bin/sh\nsrun cat $SIDEFS_WORKDIR/bad; srun cat $SIDEFS_WORKDIR/good\ncat $SIDEFS_WORKDIR/bad; touch ran",
    );
    let id = cluster.with(&files, "sbatch --parsable -w n0 -o job.out ../job").ok();
    cluster.assert_released();
    assert!(cluster.sh(&format!("scontrol show job {id}")).ok().contains("JobState=FAILED"));
    cluster.sh("test ! -e ran; grep -qx good job.out; cat job.out >&2").exits(0).says(&cause);
}

#[test]
fn the_nodes_of_a_job_never_see_different_versions() {
    let Some(cluster) = Cluster::start() else { return };
    let url = cluster.origin.put("data", "old\n");
    let manifest = cluster.sh(&format!("sidefs manifest --files {url}")).ok();
    let read = |nodes: &str| {
        let script = format!("srun -w {nodes} sh -c 'echo $SLURMD_NODENAME $(cat $SIDEFS_WORKDIR/data)'");
        cluster.sh(&script).env("SIDEFS_MANIFEST", &manifest).run()
    };
    assert_eq!(read("n0").stdout, "n0 old\n");
    cluster.origin.put("data", "new\n");
    let Outcome { code, stdout, .. } = read("n0,n1");
    let tasks: Vec<&str> = stdout.lines().filter(|line| line.starts_with('n')).collect();
    assert!(code == 1 && tasks == ["n0 old"] && stdout.contains("the source changed"), "{stdout}");

    cluster.sh("mkdir -p folder/deep; echo old > folder/deep/file").ok();
    cluster.with("--files folder", "echo new > folder/deep/file; srun true >&2").exits(1).says(&["the source changed"]);
    cluster.assert_released();
}

#[test]
fn a_job_that_is_requeued_or_cancelled_is_released_and_its_files_are_delivered() {
    let Some(cluster) = Cluster::start() else { return };
    let job = r#"#!/bin/sh
        srun sh -c 'cd "$SIDEFS_WORKDIR"; echo $(cat data) $SLURM_RESTART_COUNT >> result; exec sleep 100'"#;
    cluster.login.write("job", job);
    let files = format!("--files {} --visibility application", cluster.origin.put("data", "run"));
    // The epilog, which starts as root, is told this name.
    let directory = "'a $(b) `c`; d'";
    let submit = format!("mkdir {directory}; sbatch --parsable --requeue -N 2 --chdir {directory} ../job");
    let id = cluster.with(&files, &submit).ok();
    let started = |run: u32| {
        let check = format!("test -s mnt/containers/slurm-{id}.{run}-*/result");
        eventually("the tasks have started", || cluster.nodes.iter().all(|node| node.sh(&check).run().code == 0));
    };
    started(0);
    cluster.sh(&format!("scontrol requeue {id}")).ok();
    started(1);
    cluster.sh(&format!("scancel {id}")).ok();
    cluster.assert_released();
    let results = format!("cd {directory}; cat sidefs-slurm-{id}.*/n[01]/result; find . ! -user {}", USER.0);
    assert_eq!(cluster.sh(&results).ok(), "run\nrun\nrun 1\nrun 1");
}

#[test]
fn a_job_that_is_cancelled_while_it_fetches_is_released() {
    let Some(cluster) = Cluster::start() else { return };
    let files = format!("--files {} --fetch eager", cluster.origin.put("data", random_bytes(1 << 20, 1)));
    let manifest = cluster.sh(&format!("sidefs manifest {files}")).ok();
    cluster.origin.intercept(|request| request.is_get.then_some(Trouble::Stall));
    let submit = "sbatch --parsable -w n0 -o job.out --wrap 'touch ran'";
    let id = cluster.sh(submit).env("SIDEFS_MANIFEST", manifest).ok();
    eventually("the fetch has begun", || cluster.nodes[0].status()["fetches_in_flight"] != 0);
    cluster.sh(&format!("scancel {id}")).ok();
    cluster.assert_released();
    assert_eq!(cluster.sh("ls").ok(), "job.out");
}

#[test]
fn files_that_cannot_be_delivered_stay_on_the_node() {
    let Some(cluster) = Cluster::start() else { return };
    let files = format!("--files {}", cluster.origin.put("data", "kept"));
    cluster.with(&files, "srun -w n1 --chdir .. sh -c 'cd $SIDEFS_WORKDIR; cp data result'").ok();
    cluster.settle();
    let [container] = &cluster.nodes[1].containers()[..] else { panic!("one container should stay") };
    assert_eq!((&container["state"], &container["leftovers"][0]), (&"finished".into(), &"result".into()));
    assert_eq!(cluster.nodes[1].resources()[0]["references"], 0);

    let fetch = format!("srun -w n1 sidefs container remove {} --output out; cat out/result", container["id"]);
    assert_eq!(cluster.sh(&format!("unset SIDEFS_MOUNT; {fetch}")).ok(), "kept");
    cluster.assert_released();
}

#[test]
fn a_long_value_arrives_whole_or_is_left_out() {
    let Some(cluster) = Cluster::start() else { return };
    cluster.sh("touch plain $'a\\nprint injected' part-{1..80}.jar").ok();
    assert_eq!(cluster.with("--files 'a*'", "srun sh -c 'ls $SIDEFS_WORKDIR | wc -l'").ok(), "2");

    let count = "echo $CLASSPATH | tr : '\\n' | grep -c jar";
    let hinted = r#"set -a; eval "$(sidefs container env "${SIDEFS_WORKDIR##*/}")""#;
    cluster.login.write("task", format!("{count}; {hinted}; {count}"));
    let properties = "srun sh -c 'echo $mapreduce_job_cache_local_files | tr , \"\\n\" | grep -c jar'";
    assert_eq!(cluster.with("--libjars '*'", &format!("srun sh ../task; {properties}")).ok(), "80\n80\n80");

    // The prolog adds a colon and the working directory to this variable.
    let arriving = |length: usize| {
        let fill =
            format!("export PYTHONPATH=$(printf %0$(({length} - 1 - $1))d 0); srun sh -c 'echo ${{#PYTHONPATH}}'");
        cluster.with("--files plain", &format!("set -- $(srun sh -c 'echo ${{#SIDEFS_WORKDIR}}'); {fill}")).ok()
    };
    let longest_is = |length: usize| {
        assert_eq!(arriving(length), length.to_string());
        assert!(arriving(length + 1).contains("Slurm cannot pass on these values"));
    };
    longest_is((128 << 10) - 2 - "PYTHONPATH=".len());

    // This is how Slurm ran a task prolog while it still cut long lines.
    cluster.wrap_hook("task-prolog", "exec $hook 2>&-");
    let output = cluster.with("--libjars '*'", "srun sh ../task").ok();
    assert!(output.contains("CLASSPATH") && output.contains(hinted) && output.ends_with("\n0\n80"), "{output}");
    longest_is(4093 - "export PYTHONPATH=".len());
}

#[test]
fn every_component_of_a_heterogeneous_job_is_released_and_its_files_are_delivered() {
    let Some(cluster) = Cluster::start() else { return };
    let files = format!("--files {} --visibility application", cluster.origin.put("data", "made\n"));
    cluster.login.write("task", "cd $SIDEFS_WORKDIR; cp data result");
    for prolog in ["exec $hook", "unset SLURM_TASK_PID; exec $hook"] {
        cluster.wrap_hook("task-prolog", prolog);
        cluster.with(&files, "srun -w n0 sh ../task : -w n1 sh ../task").ok();
        cluster.assert_released();
        assert_eq!(cluster.sh("cat sidefs-*/n[01]/result; rm -r sidefs-*").ok(), "made\nmade");
    }
}

#[test]
fn a_component_that_ends_early_leaves_another_on_its_node_alone() {
    let Some(cluster) = Cluster::start() else { return };
    // Two components may share a machine, but Slurm cannot be told to, so both machines get one sidefs node.
    let on_one_node = format!("sed 's|/run/sidefs|{}|' $hook | /bin/sh", cluster.nodes[0].path("mnt").display());
    for hook in ["task-prolog", "epilog"] {
        cluster.wrap_hook(hook, &format!("PATH=/usr/bin:/bin; {on_one_node}"));
    }
    let job = r#"#!/bin/sh -e
        srun --het-group 1 sh -c 'cd $SIDEFS_WORKDIR; echo $SLURMD_NODENAME > result'
        scancel $SLURM_JOB_ID+1
        until [ -z "$(squeue --noheader --format %A | grep -x $SLURM_JOB_ID_HET_GROUP_1)" ]; do sleep 0.2; done
        cat sidefs-*/*/result $SIDEFS_WORKDIR/data"#;
    cluster.login.write("job", job);
    let files = format!("--files {}", cluster.origin.put("data", "still here\n"));
    cluster.with(&files, "sbatch -o job.out -w n0 : -w n1 ../job").ok();
    cluster.assert_released();
    assert_eq!(cluster.sh("cat job.out").ok(), "n1\nstill here");
}

/// Debian has no `nss_slurm`, so this gives each process the view of the users that it would have under that.
#[test]
fn a_user_whose_name_only_the_tasks_know_is_served_and_released() {
    let Some(cluster) = Cluster::start() else { return };
    let files = format!("--files {} --visibility application", cluster.origin.put("data", "made\n"));
    cluster.login.write("job", "#!/bin/sh\nid -un; srun -n 2 sh -c 'cd $SIDEFS_WORKDIR; cat data >> result'");
    let id = cluster.with(&files, "sbatch --parsable --hold -w n0 -n 2 -o job.out ../job").ok();

    // The nodes share this thread's mounts, and Slurm's daemons have their own.
    let forget = "mount --bind /etc/slurm/passwd /etc/passwd";
    cluster.wrap_hook("epilog", &format!("PATH=/usr/bin:/bin exec unshare --mount sh -c \"{forget}; exec $hook\""));
    cluster.login.sh(&format!("grep -v ^{}: /etc/passwd > slurm/passwd; {forget}; scontrol release {id}", USER.0)).ok();
    cluster.assert_released();
    let results = cluster.login.sh("cat home-*/job.out home-*/sidefs-*/n0/result; ls -d home-*/sidefs-* | wc -l").ok();
    assert_eq!(results, format!("{}\nmade\nmade\n1", USER.0));
}

#[test]
fn other_jobs_are_untouched_and_only_the_health_check_drains_a_node() {
    let Some(cluster) = Cluster::start() else { return };
    let script = "unset SIDEFS_MOUNT; srun -N 2 sh -c 'env; sidefs container list --json' > seen";
    cluster.sh(&format!("{script}; ! grep -E 'SIDEFS_|PYTHONPATH|workdir|\"id\"' seen")).ok();
    cluster.assert_released();

    signal(cluster.nodes[1].status()["supervisor_pid"].as_i64().unwrap(), rustix::process::Signal::KILL);
    assert_eq!(cluster.sh("srun -w n1 echo fine").ok(), "fine");
    let files = format!("--files {}", cluster.origin.put("data", "x"));
    cluster.with(&files, "srun -w n1 true >&2").exits(1).says(&["/run/sidefs"]);
    cluster.settle();

    cluster.enable_health_check();
    eventually("only the broken node is drained", || cluster.node_states() == "idle drained");
    assert_eq!(cluster.sh("sinfo --noheader --list-reasons --format %E").ok(), "sidefs");
}

/// Each `slurmd` has its own process and mount namespaces, but the two share their disks, as two jobs of one machine do.
#[test]
fn without_an_administrator_a_users_jobs_share_one_download_and_outlive_each_other() {
    const SIZE: usize = 4 << 20;
    let Some(cluster) = Cluster::start() else { return };
    cluster.wrap_hook("task-prolog", "true");
    // Slurm tracks processes by their parents here, and so misses a node that a control group would include.
    cluster.wrap_hook("epilog", &format!("kill -9 $(cat {}/$SLURM_JOB_ID.pids); true", cluster.sh("pwd").ok()));
    cluster.nodes.iter().for_each(|node| drop(node.sh("sidefs unmount mnt").ok()));
    let url = cluster.origin.put("data", random_bytes(SIZE, 1));
    cluster.login.write("expected", random_bytes(SIZE, 1));
    let job = format!(
        r#"#!/bin/sh -e
        unset SIDEFS_MOUNT
        sidefs status --json | sed -n 's/.*pid": \([0-9]*\).*/\1/p' > $SLURM_JOB_ID.pids
        sidefs run --files {url} -- sh -c 'touch $HOME/$SLURM_JOB_ID.runs; cmp data $HOME/../expected'; echo same"#
    );
    cluster.login.write("job", job);
    let start = |node: &str| cluster.sh(&format!("sbatch --parsable -w {node} -o {node}.out ../job")).ok();

    let halt = cluster.origin.halt_halfway("data");
    let first = start("n0");
    eventually("the first job fetches", || halt.files() > 0);
    let second = start("n1");
    eventually("the second job runs", || cluster.sh(&format!("test -e {second}.runs")).run().code == 0);
    let sent = cluster.origin.bytes_sent();
    cluster.sh(&format!("scancel {first}")).ok();
    eventually("the first job is gone", || cluster.sh("squeue --noheader --format %A").ok() == second);
    drop(halt);
    cluster.settle();
    assert_eq!(cluster.sh("cat n1.out; find .cache -name '*.raw' | wc -l").ok(), "same\n1");
    assert!(sent <= SIZE as u64, "{sent}");
    assert_eq!(cluster.origin.traffic(|| drop((start("n0"), cluster.settle()))).1, 0);
    assert_eq!(cluster.sh("cat n0.out").ok(), "same");
}
