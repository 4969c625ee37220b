//! One user's jobs on one machine. Each has its own node, and all share one cache.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

const SIZE: usize = 6 << 20;
/// Slow enough for jobs that start together to be fetching together.
const SLOW: Link = Link { first_byte: Duration::from_millis(20), per_connection: 4e6, total: 16e6 };
/// What reads every byte of each kind of resource that [`Jobs::with_archives`] makes, after the options that declare it.
const KINDS: [(&str, &str); 5] = [
    ("--files $ORIGIN/big#it", "cmp it $HOME/tree/big"),
    ("--archives $ORIGIN/a.tgz#it", "diff -r it/ $HOME/tree"),
    ("--archives $ORIGIN/a.zip#it", "diff -r it/ $HOME/tree"),
    ("--archives $ORIGIN/a.tar#it", "diff -r it/ $HOME/tree"),
    ("--archives $ORIGIN/b.tgz.sidefs#it", "diff -r it/ $HOME/tree"),
];

struct Jobs {
    sandbox: Sandbox,
    origin: Origin,
    /// The directories of all the nodes that were seen.
    nodes: Mutex<Vec<String>>,
}

impl Jobs {
    fn new(quirks: Quirks, config: &str) -> Self {
        let (mut sandbox, origin) = (Sandbox::new(), Origin::with(quirks));
        sandbox.write("config.toml", format!("cache_dirs = ['cache']\nretry_for = '20s'\n{config}"));
        let variables =
            [("SIDEFS_CONFIG", sandbox.path("config.toml").display().to_string()), ("ORIGIN", origin.url(""))];
        sandbox.environment.extend(variables.map(|(name, value)| (name.into(), value.trim_end_matches('/').into())));
        sandbox.write("tree/big", random_text(SIZE, 1));
        origin.put("big", random_text(SIZE, 1));
        Self { sandbox, origin, nodes: Mutex::default() }
    }

    fn with_archives(quirks: Quirks, config: &str) -> Self {
        let jobs = Self::new(quirks, config);
        (0..60).for_each(|seed| drop(jobs.sandbox.write(&format!("tree/d/{seed}"), random_text(30_000, seed))));
        let pack = "tar -C tree -cf a.tar .; gzip -1 < a.tar | tee b.tgz > a.tgz; (cd tree; zip -1qr ../a.zip .)";
        jobs.sandbox.sh(&format!("{pack}; sidefs index b.tgz")).ok();
        jobs.origin.copy(&jobs.sandbox, &["a.tar", "a.tgz", "a.zip", "b.tgz", "b.tgz.sidefs"]);
        jobs
    }

    fn unstarted(&self, job: u32, script: &str) -> Command {
        let mut command = self.sandbox.sh(script);
        command.env("SLURM_JOB_ID", job.to_string());
        command
    }

    /// Starts the job's node if need be.
    fn status(&self, job: u32) -> Value {
        let status = self.unstarted(job, "sidefs status --json").json();
        self.nodes.lock().push(status["mount"].as_str().unwrap().to_owned());
        status
    }

    fn sh(&self, job: u32, script: &str) -> Command {
        self.status(job);
        self.unstarted(job, script)
    }

    fn task(&self, job: u32, options: &str) -> Task {
        Task::of(self.sh(job, &format!("exec sidefs run {options} -- bash")))
    }

    fn reader(&self, job: u32, (options, check): (&str, &str)) -> Command {
        let mut command = self.sh(job, &format!("exec timeout 120 sidefs run {options} -- {check}"));
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// The supervisor, the server and the workers.
    fn processes(&self, job: u32) -> Vec<i64> {
        let [supervisor, server] = ["supervisor_pid", "pid"].map(|key| self.status(job)[key].as_i64().unwrap());
        [vec![supervisor, server], children(server)].concat()
    }

    fn resources(&self, job: u32) -> Vec<Value> {
        self.sh(job, "sidefs cache list --json").json().as_array().unwrap().clone()
    }

    fn stored(&self, pattern: &str) -> usize {
        self.sandbox.sh(&format!("find cache -name '{pattern}'")).ok().lines().count()
    }

    fn size_of(&self, name: &str) -> u64 {
        self.origin.path(name).metadata().unwrap().len()
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        let mut nodes = self.nodes.lock();
        nodes.sort();
        nodes.dedup();
        for node in nodes.iter() {
            self.sandbox.sh(&format!("timeout 60 sidefs unmount --force {node}")).run();
        }
        if std::thread::panicking() {
            eprintln!("--- node log\n{}", self.sandbox.sh("find cache -name node.log | xargs tail").run().stdout);
        }
    }
}

#[track_caller]
fn succeeds(reader: Child) {
    let output = reader.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

fn slow() -> Quirks {
    Quirks { link: Some(SLOW), ..Quirks::default() }
}

#[test]
fn jobs_that_start_together_download_and_store_each_kind_of_resource_once() {
    if !needs(&["zip"]) {
        return;
    }
    let jobs = Jobs::with_archives(slow(), "");
    for (kind, source) in KINDS.into_iter().zip(["big", "a.tgz", "a.zip", "a.tar", "b.tgz"]) {
        let readers: Vec<Command> = (0..4).map(|job| jobs.reader(job, kind)).collect();
        let run =
            || readers.into_iter().map(|mut it| it.spawn().unwrap()).collect::<Vec<_>>().into_iter().for_each(succeeds);
        let (_, bytes) = jobs.origin.traffic(run);
        // Each job reads the first bytes of an index when it declares it.
        let most = jobs.size_of(source) + if source == "b.tgz" { 5 * jobs.size_of("b.tgz.sidefs") } else { 0 };
        assert!(bytes <= most, "{bytes} bytes were sent for {source}, which needs {most}");
    }
    assert_eq!((jobs.stored("*.json"), jobs.stored("resources")), (KINDS.len(), 1));
    assert_eq!(jobs.resources(3).len(), KINDS.len());
    jobs.sh(2, "sidefs cache verify").ok();
}

#[test]
fn a_source_that_sends_only_the_whole_is_downloaded_once_too() {
    for quirks in [Quirks { ignores_ranges: true, ..slow() }, Quirks { no_length: true, ..slow() }] {
        let jobs = Jobs::new(quirks, "");
        let readers: Vec<Command> = (0..3).map(|job| jobs.reader(job, KINDS[0])).collect();
        readers.into_iter().map(|mut it| it.spawn().unwrap()).collect::<Vec<_>>().into_iter().for_each(succeeds);
        assert!(jobs.origin.bytes_sent() < 2 * SIZE as u64 && jobs.stored("*.raw") == 1);
    }
}

#[test]
fn a_job_goes_on_where_another_was_killed_as_a_whole() {
    if !needs(&["zip"]) {
        return;
    }
    let jobs = Jobs::with_archives(Quirks::default(), "");
    for (victim, kind) in (1..).zip(KINDS) {
        let halt = jobs.origin.halt_halfway("");
        let mut first = jobs.reader(victim, kind).spawn().unwrap();
        eventually("the first job fetches", || halt.files() > 0);
        let second = jobs.reader(0, kind).spawn().unwrap();
        std::thread::sleep(Duration::from_millis(200));
        let run = i64::from(first.id());
        [jobs.processes(victim), children(run), vec![run]].concat().into_iter().for_each(|it| signal(it, Signal::KILL));
        first.wait().unwrap();
        drop(halt);
        succeeds(second);
    }
    assert_eq!(jobs.stored("*.json"), KINDS.len());
}

#[test]
fn a_job_that_is_suspended_in_mid_download_holds_up_no_other_for_good_and_spoils_nothing_when_it_goes_on() {
    if !needs(&["zip"]) {
        return;
    }
    let jobs = Jobs::with_archives(Quirks::default(), "timeout = '100s'\nscrub_interval = '0s'");
    let (halt, kinds) = (jobs.origin.halt_halfway(""), &KINDS[..2]);
    let suspended: Vec<Child> = kinds.iter().map(|kind| jobs.reader(1, *kind).spawn().unwrap()).collect();
    eventually("the first job fetches", || halt.files() == kinds.len());
    let processes = jobs.processes(1);
    // A job that is stopped while it records a piece is waited for, so that instant is avoided.
    let inode = jobs.sandbox.sh("stat -c %i cache/v1/locks").ok();
    let is_stopped = format!("! grep -hv ') T ' /proc/{}/task/*/stat | grep -q .", processes[1]);
    eventually("the job is stopped between two pieces", || {
        processes.iter().for_each(|it| signal(*it, Signal::CONT));
        std::thread::sleep(Duration::from_millis(50));
        processes.iter().for_each(|it| signal(*it, Signal::STOP));
        eventually("all its threads have stopped", || jobs.sandbox.sh(&is_stopped).run().code == 0);
        !std::fs::read_to_string("/proc/locks").unwrap().contains(&format!(":{inode} "))
    });
    drop(halt);
    let others: Vec<Child> = (2..4)
        .flat_map(|job| kinds.iter().map(|kind| jobs.reader(job, *kind).spawn().unwrap()).collect::<Vec<_>>())
        .collect();
    let outputs: Vec<_> = others.into_iter().map(|it| it.wait_with_output().unwrap()).collect();
    // From here on only the cache has the bytes.
    jobs.origin.intercept(|request| request.is_get.then_some(Trouble::Status(404)));
    processes.iter().for_each(|it| signal(*it, Signal::CONT));
    assert!(outputs.iter().all(|it| it.status.success()), "{outputs:?}");
    suspended.into_iter().for_each(succeeds);
    kinds.iter().for_each(|kind| drop(jobs.reader(4, *kind).ok()));
    jobs.sh(2, "sidefs cache verify").ok();
}

#[test]
fn what_a_killed_job_had_fetched_is_not_fetched_again() {
    let jobs = Jobs::new(Quirks::default(), "");
    jobs.sh(1, "head -c 3000000 $(sidefs container create --fetch demand --files $ORIGIN/big)/big > /dev/null").ok();
    jobs.processes(1).into_iter().for_each(|it| signal(it, Signal::KILL));
    let (_, bytes) = jobs.origin.traffic(|| drop(jobs.reader(2, KINDS[0]).ok()));
    assert!(bytes < SIZE as u64 - 2_000_000, "{bytes}");
}

#[test]
fn what_one_job_holds_no_other_evicts_even_while_its_server_is_replaced() {
    let jobs = Jobs::new(Quirks::default(), "target_size = '1MiB'\nclean_interval = '10ms'");
    let mut task = jobs.task(1, "--fetch eager --files $ORIGIN/big");
    let id = jobs.resources(2)[0]["id"].as_str().unwrap().to_owned();
    jobs.sh(2, &format!("sidefs cache evict {id}")).fails(&["held"]);
    let [supervisor, server] = jobs.processes(1)[..2] else { unreachable!() };
    signal(supervisor, Signal::STOP);
    signal(server, Signal::KILL);
    let cleaned = jobs.sh(2, "sleep 0.2; sidefs cache clean").run();
    signal(supervisor, Signal::CONT);
    assert!(cleaned.code == 0 && task.does("cmp big $HOME/tree/big"));
    assert_eq!(jobs.origin.bytes_sent(), SIZE as u64);
    task.succeeds_silently();
    eventually("it is evicted", || {
        jobs.stored("*.raw") == 0 && [1, 2].iter().all(|job| jobs.resources(*job).is_empty())
    });
}

#[test]
fn the_target_size_counts_what_all_jobs_have_fetched_and_a_killed_job_holds_nothing() {
    let jobs = Jobs::new(Quirks::default(), "target_size = '8MiB'\nclean_interval = '50ms'");
    jobs.origin.put("other", random_bytes(SIZE, 2));
    jobs.status(2);
    jobs.sh(1, "sidefs container create --fetch eager --files $ORIGIN/big").ok();
    jobs.sh(2, "sidefs container create --fetch eager --files $ORIGIN/other").ok();
    assert_eq!((jobs.stored("*.raw"), jobs.resources(2).len()), (2, 2));
    jobs.processes(1).into_iter().for_each(|it| signal(it, Signal::KILL));
    eventually("the killed job's resource is evicted", || jobs.stored("*.raw") == 1);
    assert!(jobs.resources(2)[0]["uri"].as_str().unwrap().ends_with("other"));
}

#[test]
fn rot_that_one_job_finds_fails_the_tasks_of_another_that_may_have_read_it() {
    let jobs = Jobs::new(Quirks::default(), "");
    let task = jobs.task(1, "--fetch eager --files $ORIGIN/big");
    jobs.sandbox.sh("printf rot | dd of=$(echo cache/v1/resources/*.raw) seek=9 conv=notrunc status=none").ok();
    // The report waits for the next server.
    let [supervisor, server] = jobs.processes(1)[..2] else { unreachable!() };
    signal(supervisor, Signal::STOP);
    signal(server, Signal::KILL);
    let verified = jobs.sh(2, "sidefs cache verify").run();
    signal(supervisor, Signal::CONT);
    assert_ne!(verified.code, 0);
    task.fails(&["found damaged"]);
    jobs.reader(1, KINDS[0]).ok();
}

#[test]
fn jobs_share_a_spare_beside_a_node_that_cannot_share_and_it_is_merged_afterwards() {
    let jobs = Jobs::new(Quirks::default(), "");
    jobs.sandbox.sh("mkdir -p cache/v1").ok();
    // This is all that such a node does to keep others out.
    let lock = std::fs::File::create(jobs.sandbox.path("cache/v1/lock")).unwrap();
    lock.lock().unwrap();
    (1..3).for_each(|job| drop(jobs.reader(job, KINDS[0]).ok()));
    lock.unlock().unwrap();
    for job in 1..3 {
        jobs.sh(job, &format!("sidefs unmount {}", jobs.status(job)["mount"])).ok();
    }
    jobs.reader(3, KINDS[0]).ok();
    assert_eq!((jobs.origin.bytes_sent(), jobs.stored("spare-*")), (SIZE as u64, 0));
}

/// Jobs come, are killed, lose their servers and clean the cache at random. Whichever task ends has read the right bytes.
#[test]
fn no_job_reads_a_wrong_byte_whatever_the_others_do() {
    if !needs(&["zip"]) {
        return;
    }
    let link = Link { total: 60e6, per_connection: 20e6, ..SLOW };
    let jobs = Jobs::with_archives(Quirks { link: Some(link), ..slow() }, "target_size = '10MiB'");
    let rounds = std::env::var("SHARING_ROUNDS").map_or(10, |rounds| rounds.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..rounds {
        let kinds = [(); 2].map(|()| random.choice(KINDS).unwrap());
        let victim = jobs.processes(3 + round);
        let mut readers =
            [0, 1, 2, 3 + round].map(|job| jobs.reader(job, random.choice(kinds).unwrap()).spawn().unwrap());
        std::thread::sleep(Duration::from_millis(random.u64(..300)));
        signal(jobs.processes(random.u32(..3))[1], Signal::KILL);
        let run = i64::from(readers[3].id());
        [children(run), vec![run], children(victim[1]), victim]
            .concat()
            .into_iter()
            .for_each(|it| signal(it, Signal::KILL));
        readers[3].wait().unwrap();
        jobs.sh(random.u32(..3), "sidefs cache clean").ok();
        readers.into_iter().take(3).for_each(succeeds);
    }
    jobs.sh(0, "sidefs cache verify").ok();
}

#[test]
fn the_mounts_of_a_killed_job_are_cleared_by_the_next() {
    let jobs = Jobs::new(Quirks::default(), "");
    let (status, processes) = (jobs.status(1), jobs.processes(1));
    processes.iter().for_each(|it| signal(*it, Signal::KILL));
    let has_ended = |pid: &i64| std::fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count) == 0;
    eventually("the node has died", || processes.iter().all(has_ended));
    jobs.status(2);
    let is_cleared = format!("! grep {0} /proc/mounts && ! test -e {0}", status["mount"]);
    eventually("its directory is gone", || jobs.sandbox.sh(&is_cleared).run().code == 0);
}

#[test]
fn a_job_that_starts_leaves_the_content_of_a_held_resource_whose_record_was_deleted() {
    let jobs = Jobs::new(Quirks::default(), "");
    let mut task = jobs.task(1, "--fetch eager --files $ORIGIN/big");
    let server = jobs.processes(1)[1];
    signal(server, Signal::STOP);
    let started = jobs.unstarted(2, "rm cache/v1/resources/*.json && sidefs status").run();
    signal(server, Signal::CONT);
    jobs.status(2);
    assert!(started.code == 0 && task.does("cmp big $HOME/tree/big"));
    assert_eq!(jobs.origin.bytes_sent(), SIZE as u64);
    task.succeeds_silently();
}
