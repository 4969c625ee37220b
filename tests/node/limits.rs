//! Input past a stated limit is refused without much time or memory, and one user cannot stop another.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::support::*;

#[test]
fn archives_past_a_limit_are_refused_by_their_headers() {
    let node = Node::start();
    let tar = |path: &str, size: u64| {
        let (mut builder, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(size);
        builder.append_data(&mut header, path, &b""[..]).unwrap();
        builder.into_inner().unwrap()
    };
    // Only the end records of a zip64 that claims three million members.
    let numbers = |values: &[u64]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<u8>>();
    let zip = [
        &b"PK\x06\x06"[..],
        &numbers(&[44]),
        &[45, 0, 45, 0],
        &numbers(&[0, 3_000_000, 3_000_000, 0, 0]),
        b"PK\x06\x07\0\0\0\0",
        &numbers(&[0]),
        &[1, 0, 0, 0],
        b"PK\x05\x06\0\0\0\0",
        &[0xff; 12],
        &[0, 0],
    ];
    let cases = [
        (tar("huge", 2 << 40), "1 TiB"),
        (tar(&"d/".repeat(3000), 0), "longer than"),
        (zip.concat(), "more than 2097152 members"),
    ];
    for (archive, limit) in cases {
        node.write("a", archive);
        node.sh("sidefs prefetch --archives a").fails(&[limit]);
    }
    assert!(node.peak_mib() < 150.0);
}

#[test]
fn jobs_past_a_limit_are_refused_before_any_source_is_asked() {
    let (node, origin) = (Node::start(), Origin::start());
    node.sh("truncate -s 10G m.json; ulimit -v 1000000; sidefs run --manifest m.json -- true")
        .exits(125)
        .says(&["16.0 MiB"]);
    let items: Vec<String> =
        (0..20_001).map(|index| format!("{{\"uri\": \"{}\"}}", origin.url(&index.to_string()))).collect();
    node.write("m.json", format!("{{\"version\": 1, \"resources\": [{}]}}", items.join(",")));
    node.sh("sidefs run --manifest m.json -- true").exits(125).says(&["at most 20000 entries"]);
    node.sh("truncate -s 2T big; sidefs run --fetch demand --files big -- true").exits(125).says(&["1 TiB"]);
    assert!(origin.requests() == 0 && node.peak_mib() < 150.0);
}

#[test]
fn a_users_flood_of_stalled_clients_stops_nobody_else() {
    if !needs_root() {
        return;
    }
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit, maximum: limit },
    )
    .unwrap();
    let node = Node::start();
    let stall = |_| {
        let mut connection = UnixStream::connect(node.path("mnt/control")).unwrap();
        let _ = connection.write_all(&[0, 0, 1, 0, b'{']);
        connection
    };
    let flood: Vec<UnixStream> = (0..1100).map(stall).collect();
    node.sh("sidefs status").fails(&["at most 1024"]);
    assert_eq!(node.sh_as(User::ALICE, "echo hers > f; sidefs run --files f -- cat f").ok(), "hers");
    drop(flood);
    eventually("the user is served again", || node.sh("sidefs status").run().code == 0);
}

#[test]
fn a_users_stalled_fetches_leave_the_shared_worker_to_others() {
    if !needs_root() {
        return;
    }
    let (node, origin) = (Node::with_config("timeout = '5min'"), Origin::start());
    let urls: Vec<String> = (0..300).map(|number| origin.put(&format!("stalled{number}"), "x")).collect();
    let stalled = Arc::new(AtomicUsize::new(0));
    let counted = stalled.clone();
    origin.intercept(move |request| {
        let stalls = request.is_get && request.target.contains("stalled") && counted.fetch_add(1, Relaxed) < 256;
        stalls.then_some(Trouble::Stall)
    });
    let mut task = Task::start(&node, Some(User::ALICE), &format!("--fetch demand --files {}", urls.join(",")));
    assert!(task.does("for name in stalled*; do cat $name & done"));
    eventually("her share of the server is in use", || stalled.load(Relaxed) >= 256);
    let read = |user, url: &str| node.sh_as(user, &format!("timeout 60 sidefs run --files {url}#f -- cat f")).ok();
    assert_eq!(read(User::BOB, &origin.put("his", "his")), "his");
    let elsewhere = Origin::start();
    assert_eq!(read(User::ALICE, &elsewhere.put("hers", "hers")), "hers");
    assert_eq!(stalled.load(Relaxed), 256);
    assert!(task.does("kill $(jobs -p); wait"));
    task.exit();
}

#[test]
fn a_user_with_ever_new_credentials_keeps_few_workers() {
    let node = Node::start();
    node.sh("touch f; for number in {1..70}; do AWS_PROFILE=$number sidefs manifest --files f; done").ok();
    eventually("the idle workers go", || children(node.server_pid()).len() <= 64);
}

/// The proportional set size of the node's processes together, or `None` if one of them came or went meanwhile.
fn node_pss_bytes(supervisor: i64, server: i64) -> Option<u64> {
    let pss = |pid: &i64| {
        let rollup = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
        let line = rollup.lines().find_map(|line| line.strip_prefix("Pss:"))?;
        Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
    };
    // A child shares the server's memory until it has started its own program.
    let has_started =
        |pid: &i64| std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.ends_with(b"worker\0"));
    let workers: Vec<i64> = children(server).into_iter().filter(has_started).collect();
    [supervisor, server].iter().chain(&workers).map(pss).sum()
}

#[test]
fn an_idle_supervisor_has_not_filled_its_request_buffers() {
    let node = Node::start();
    node.sh("sidefs run -- true").ok();
    let kib = node.sh(&format!("awk '/RssAnon/ {{ print $2 }}' /proc/{}/status", node.status()["supervisor_pid"])).ok();
    assert!(kib.parse::<u64>().unwrap() < 16 << 10, "{kib} KiB");
}

#[test]
fn many_containers_unpack_at_once_within_the_memory_budget() {
    const CONTAINERS: usize = 24;
    if !needs_root() {
        return;
    }
    let (node, origin) = (Node::with_config("memory_budget = '256MiB'"), Origin::start());
    // The window is as large as the content, so each unpacking takes over 20 MiB.
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(24).unwrap();
    encoder.write_all(&random_bytes(100_000, 1).repeat(160)).unwrap();
    let archive = encoder.finish().unwrap();
    let run = |number| {
        let url = origin.put(&format!("{number}/m.zst"), &archive);
        let task = format!("AWS_PROFILE={number} sidefs run --visibility private --archives {url}#a -- stat -c %s a/m");
        node.sh_as([User::ALICE, User::BOB][number % 2], &task).ok()
    };
    let (status, mut peak) = (node.status(), 0);
    let pid = |key: &str| status[key].as_i64().unwrap();
    std::thread::scope(|scope| {
        let tasks: Vec<_> = (0..CONTAINERS).map(|number| scope.spawn(move || run(number))).collect();
        while !tasks.iter().all(|task| task.is_finished()) {
            peak = peak.max(node_pss_bytes(pid("supervisor_pid"), pid("pid")).unwrap_or(0));
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        tasks.into_iter().for_each(|task| assert_eq!(task.join().unwrap(), "16000000"));
    });
    println!("peak: {} MiB", peak >> 20);
    assert!((1..=256 << 20).contains(&peak), "{} MiB", peak >> 20);
    assert!(children(pid("pid")).len() < CONTAINERS / 2);
    assert!((1..=256 << 20).contains(&node.status()["memory_bytes"].as_u64().unwrap()));
}

#[test]
fn a_users_stalled_workers_leave_room_for_another_users() {
    if !needs_root() {
        return;
    }
    let (node, origin) = (Node::with_config("memory_budget = '256MiB'\ntimeout = '5min'"), Origin::start());
    let stalled = Arc::new(AtomicUsize::new(0));
    let counted = stalled.clone();
    origin.intercept(move |request| {
        let stalls = request.is_get && request.target.contains("stalled");
        stalls.then(|| counted.fetch_add(1, Relaxed)).map(|_| Trouble::Stall)
    });
    let run = |number: usize, name: &str| {
        let url = origin.put(&format!("{name}{number}"), name);
        format!("AWS_PROFILE={number} exec sidefs run --visibility private --files {url}#f -- cat f 2> /dev/null")
    };
    let mut hers: Vec<_> =
        (0..8).map(|number| node.sh_as(User::ALICE, &run(number, "stalled")).spawn().unwrap()).collect();
    eventually("her share of the workers is stalled", || stalled.load(Relaxed) >= 3);
    assert_eq!(node.sh_as(User::BOB, &run(0, "his")).ok(), "his");
    assert!(stalled.load(Relaxed) < hers.len());
    hers.iter_mut().for_each(|task| drop((task.kill(), task.wait())));
}

#[test]
fn however_many_users_wait_for_slow_tarballs_another_unpacks() {
    if !needs_root() {
        return;
    }
    // This has room for three users' unpacking, and for four workers that read sources.
    let (node, origin) = (Node::with_config("memory_budget = '256MiB'\ntimeout = '5min'"), Origin::start());
    node.write("f", random_bytes(1 << 20, 1));
    node.sh("tar czf f.tgz f").ok();
    let tarball = std::fs::read(node.path("f.tgz")).unwrap();
    let run = |user, name: &str| {
        let url = origin.put(name, &tarball);
        node.sh_as(user, &format!("exec sidefs run --visibility private --archives {url}#a -- cmp a/f $HOME/../f"))
    };
    let (halt, mut slow) = (origin.halt_halfway("slow"), Vec::new());
    for user in ["daemon", "sys", "games", "man", "lp", "mail"] {
        slow.push(run(User(user), &format!("slow-{user}.tgz")).spawn().unwrap());
        eventually("one more tarball has stopped arriving", || halt.files() == slow.len());
        let mut bobs = run(User::BOB, &format!("beside-{user}.tgz")).spawn().unwrap();
        eventually(&format!("Bob has read beside {} others", slow.len()), || bobs.try_wait().unwrap().is_some());
        assert!(bobs.wait().unwrap().success());
    }
    // The base, the unpacking of three and the workers and requests of four. All six would be charged over 160 MiB.
    let charged = node.status()["memory_bytes"].as_u64().unwrap();
    assert!(charged <= 140 << 20, "{} MiB", charged >> 20);
    drop(halt);
    assert!(slow.iter_mut().all(|task| task.wait().unwrap().success()));
}

#[test]
fn more_users_than_the_budget_has_workers_for_take_turns_at_sources_that_cannot_be_resumed() {
    if !needs_root() {
        return;
    }
    let node = Node::with_config("memory_budget = '256MiB'\ntimeout = '5min'");
    let (content, server) = (random_bytes(100_000, 1), node.status()["pid"].as_i64().unwrap());
    node.write("f", &content);
    let users = ["daemon", "sys", "games", "man", "lp", "mail", "news", "uucp"];
    for quirks in
        [Quirks { ignores_ranges: true, ..Quirks::default() }, Quirks { no_length: true, ..Quirks::default() }]
    {
        let origin = Origin::with(quirks);
        let run = |user: &'static str, name: &str| {
            let url = origin.put(&format!("{name}-{user}"), &content);
            node.sh_as(User(user), &format!("exec sidefs run --visibility private --files {url}#f -- cmp f $HOME/../f"))
        };
        let halt = origin.halt_halfway("slow");
        let mut slow: Vec<_> = users.iter().map(|user| run(user, "slow").spawn().unwrap()).collect();
        eventually("each has had a turn", || halt.files() == users.len());
        // There is room for four of the users' workers, beside the two public ones.
        assert!(children(server).len() <= 6, "{} workers", children(server).len());
        run(User::BOB.0, "quick").ok();
        drop(halt);
        assert!(slow.iter_mut().all(|task| task.wait().unwrap().success()));
    }
}

#[test]
fn workers_that_do_not_end_their_preempted_jobs_are_ended() {
    if !needs_root() {
        return;
    }
    let (node, origin) = (Node::with_config("memory_budget = '256MiB'\ntimeout = '5min'"), Origin::start());
    let run = |user: &'static str, name: &str| {
        let url = origin.put(&format!("{name}-{user}"), name);
        node.sh_as(User(user), &format!("exec sidefs run --visibility private --files {url}#f -- grep -q {name} f"))
    };
    let halt = origin.halt_halfway("slow");
    let mut slow = ["daemon", "sys", "games", "man"].map(|user| run(user, "slow").spawn().unwrap());
    eventually("they have all the workers", || halt.files() == slow.len());
    let workers = children(node.status()["pid"].as_i64().unwrap());
    workers.iter().for_each(|worker| signal(*worker, rustix::process::Signal::STOP));
    let mut bobs = run(User::BOB.0, "quick").spawn().unwrap();
    eventually("Bob has read", || bobs.try_wait().unwrap().is_some());
    workers.iter().for_each(|worker| signal(*worker, rustix::process::Signal::CONT));
    drop(halt);
    assert!(slow.iter_mut().chain([&mut bobs]).all(|task| task.wait().unwrap().success()));
}

/// A zstd stream that fills a window of this size, and a zip of it.
fn with_window(window_log: u32) -> (Vec<u8>, Vec<u8>) {
    let block = random_bytes(1 << 20, 1);
    let (size, mut crc) = (1u32 << window_log, crc32fast::Hasher::new());
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(window_log).unwrap();
    for _ in 0..size >> 20 {
        encoder.write_all(&block).unwrap();
        crc.update(&block);
    }
    let packed = encoder.finish().unwrap();
    // A zip of the one member `m`, whose method is 93.
    let sizes = [crc.finalize(), packed.len() as u32, size].map(u32::to_le_bytes).concat();
    let fields = [&b"\x3f\0\0\0\x5d\0\0\0\x21\0"[..], &sizes, b"\x01\0\0\0"].concat();
    let member = [&b"PK\x03\x04"[..], &fields, b"m", &packed].concat();
    let directory = [&b"PK\x01\x02\x3f\0"[..], &fields, &[0; 14], b"m"].concat();
    let place = [directory.len() as u32, member.len() as u32].map(u32::to_le_bytes).concat();
    let end = [&b"PK\x05\x06\0\0\0\0\x01\0\x01\0"[..], &place, &[0; 2]].concat();
    (packed, [member, directory, end].concat())
}

#[test]
fn a_window_that_outgrows_its_part_borrows_and_one_that_never_fits_is_refused() {
    let node = Node::with_config("memory_budget = '256MiB'");
    for (window_log, fits) in [(25, true), (27, false)] {
        let (packed, zip) = with_window(window_log);
        node.write(&format!("{window_log}/m.zst"), packed);
        node.write(&format!("{window_log}/m.zip"), zip);
        for name in ["m.zst", "m.zip"] {
            let mut read =
                node.sh(&format!("sidefs run --archives {window_log}/{name}#a -- cmp -n 1 a/m a/m -i 1:1048577"));
            if fits {
                read.ok();
            } else {
                read.fails(&["more memory than a `memory_budget` of 256"]);
            }
        }
    }
}

#[test]
fn many_members_with_huge_windows_do_not_wait_for_each_other() {
    let node = Node::with_config("memory_budget = '256MiB'");
    let (_, zip) = with_window(27);
    (0..12).for_each(|number| drop(node.write(&format!("{number}.zip"), &zip)));
    let read = "seq 0 11 | xargs -P 12 -I N head -c 1 N.zip/m";
    node.sh(&format!("sidefs run --archives '*.zip' -- sh -c '{read}'")).fails(&["more memory than a `memory_budget`"]);
    node.write("fits", with_window(25).1);
    node.sh("sidefs run --archives fits#a -- cmp -n 1 a/m a/m -i 1:1048577").ok();
}

#[test]
fn a_worker_does_not_keep_the_buffers_of_many_idle_connections() {
    let node = Node::with_config("timeout = '5min'");
    let origin = Origin::with(Quirks { link: Some(Link::WIDE), ..Quirks::default() });
    let content = random_bytes(2 << 20, 1);
    let urls: Vec<String> = (0..60).map(|number| origin.put(&format!("f{number}"), &content)).collect();
    node.create(&format!("--fetch eager --files {}", urls.join(",")));
    let workers = children(node.status()["pid"].as_i64().unwrap());
    let anonymous_kib = |worker| node.sh(&format!("awk '/RssAnon/ {{ print $2 }}' /proc/{worker}/status")).ok();
    // The buffers take about 30 MiB, and the worker itself about 5.
    eventually("they are freed", || workers.iter().all(|it| anonymous_kib(it).parse::<u64>().unwrap() < 8 << 10));
}

#[test]
fn a_user_leaves_room_on_the_cache_disk_for_others() {
    let Some(node) = SmallDisk::node("size=102M", "min_free = '2MiB'") else { return };
    node.sh("truncate -s 95M all; truncate -s 60M most; truncate -s 32M more; truncate -s 8M some
        head -c 120M /dev/zero | gzip -1 > bomb.gz")
        .ok();
    let hold = |user, name| node.sh_as(user, &format!("sidefs container create --fetch eager --files ../{name}"));
    hold(User::ALICE, "all").fails(&["their share", "must stay free for others"]);
    node.sh_as(User::ALICE, "sidefs run --archives ../bomb.gz#b -- ls b/").fails(&["No space left"]);
    let workdir = hold(User::ALICE, "most").ok();
    hold(User::ALICE, "more").fails(&["their share"]);
    node.sh_as(User::ALICE, "sidefs run --fetch demand --files ../more -- sh -c 'cat more > /dev/null'")
        .fails(&["their share"]);
    hold(User::BOB, "some").ok();
    node.remove(workdir.as_ref());
    hold(User::ALICE, "more").ok();
}

#[test]
fn a_user_leaves_inodes_on_the_cache_disk_for_others() {
    let Some(node) = SmallDisk::node("size=40M,nr_inodes=500", "") else { return };
    node.sh("mkdir a b c; for name in {a,b,c}/{1..60}; do echo x > $name; done").ok();
    let hold = |user, files| node.sh_as(user, &format!("sidefs container create --fetch eager --files {files}"));
    let workdir = hold(User::ALICE, "'../a/*'").ok();
    hold(User::ALICE, "'../b/*'").fails(&["their share of the inodes"]);
    hold(User::BOB, "../b/1,../b/2,../b/3").ok();
    // What she no longer holds makes way.
    node.remove(workdir.as_ref());
    for files in ["b", "c", "a"] {
        node.sh_as(User::ALICE, &format!("sidefs prefetch --files '../{files}/*'")).ok();
    }
}

/// A node whose cache is on a file system of its own.
struct SmallDisk(Node);

impl SmallDisk {
    fn node(options: &str, config: &str) -> Option<Self> {
        needs_root().then(private_mounts_with_fuse)?;
        let sandbox = Sandbox::new();
        sandbox.sh(&format!("mkdir cache; mount -t tmpfs -o {options} tmpfs cache")).ok();
        Some(Self(Node::start_in(sandbox, config)))
    }
}

impl std::ops::Deref for SmallDisk {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.0
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        self.sh("timeout 60 sidefs unmount mnt --force; umount -l cache").run();
    }
}
