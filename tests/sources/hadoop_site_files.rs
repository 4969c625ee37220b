//! Site files, read by Hadoop's own `Configuration` and by sidefs.

use crate::hadoop_cluster::class_path;
use crate::support::*;

/// Where `webhdfs://site` is.
const KEY: &str = "dfs.namenode.http-address.site";
const XINCLUDE: &str = "xmlns:xi='http://www.w3.org/2001/XInclude'";

/// Prints the value of a property in each of several directories.
const HADOOP: &str = r#"import org.apache.hadoop.conf.Configuration; import org.apache.hadoop.fs.Path;
    public class Get { public static void main(String[] words) {
        for (int index = 1; index < words.length; index++) {
            Configuration conf = new Configuration(false);
            conf.addResource(new Path(words[index], "core-site.xml"));
            conf.addResource(new Path(words[index], "hdfs-site.xml"));
            System.out.println("value " + conf.getTrimmed(words[0]));
    } } }"#;

fn address(origin: &Origin) -> String {
    url::Url::parse(&origin.url("")).unwrap().authority().to_owned()
}

fn property(value: &str) -> String {
    format!("<property><name>{KEY}</name><value>{value}</value></property>")
}

fn site(body: &str) -> String {
    format!("<configuration {XINCLUDE}>{body}</configuration>")
}

/// The origin is no name node, so the command fails. What counts is whether it asks there.
#[track_caller]
fn assert_asks(origin: &Origin, command: &mut std::process::Command) {
    let before = origin.requests();
    let outcome = command.run();
    assert!(origin.requests() > before, "{command:?}: {outcome:#?}");
}

fn create(node: &Node) -> std::process::Command {
    node.sidefs(["container", "create", "--visibility", "private", "--files", "webhdfs://site/f"])
}

#[test]
fn a_site_file_means_to_sidefs_what_it_means_to_hadoop() {
    let Some(class_path) = class_path() else { return };
    let (node, origin, other) = (Node::start(), Origin::start(), Origin::start());
    let (right, wrong) = (address(&origin), address(&other));
    let (good, bad) = (property(&right), property(&wrong));
    let (part, entity) = (node.write("a part.xml", format!("<any>{good}</any>")), node.write("entity.xml", &good));
    let latin = [b"<?xml version='1.0' encoding='ISO-8859-1'?><!-- caf\xe9 -->", site(&good).as_bytes()].concat();
    let wide = format!("\u{feff}{}", site(&good)).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let core_only = [
        site(&format!("<property><value>nameless</value></property><property/>{good}")),
        site(&format!("{good}{bad}{good}")),
        site(&property("${env.NAME_NODE}")),
        site(&property(&format!("${{env.NAME_NODE:-{wrong}}}"))),
        site(&property(&format!("${{env.EMPTY:-{right}}}"))),
        site(&property(&format!("${{env.UNSET-{right}}}${{env.EMPTY-x}}"))),
        site(&format!("<property name='usual' value='{right}'/>{}", property("${env.UNSET:-${usual}}"))),
        site(&format!("<xi:include href='{}'/>", part.replace("file://", "file:"))),
        site(&format!("<xi:include href='absent.xml'><xi:fallback>{good}</xi:fallback></xi:include>")),
        format!("<!DOCTYPE configuration [<!ENTITY more SYSTEM '{entity}'>]>{}", site("&more;")),
        format!("<settings>{good}</settings>"),
    ];
    let core_only = core_only.map(String::into_bytes).into_iter().chain([latin, wide]);
    let mut cases: Vec<_> = core_only.map(|core| (core, site(""))).collect();
    cases.push((site(&good.replace("</value>", "</value><final>true</final>")).into(), site(&bad)));
    cases.push((site(&good).into(), site(&property(""))));

    let variables = [("NAME_NODE", right.as_str()), ("EMPTY", "")];
    let directories: Vec<_> = (0..cases.len()).map(|index| node.path(&format!("case-{index}"))).collect();
    for (index, (core, hdfs)) in cases.iter().enumerate() {
        node.write(&format!("case-{index}/core-site.xml"), core);
        node.write(&format!("case-{index}/hdfs-site.xml"), hdfs);
    }
    node.write("Get.java", HADOOP);
    let mut hadoop = node.sh(&format!(
        "java -XX:TieredStopAtLevel=1 -cp '{}' Get.java \"$0\" \"$@\" | sed -n 's/^value //p'",
        class_path.trim()
    ));
    assert_eq!(hadoop.arg(KEY).args(&directories).envs(variables).ok(), vec![right.as_str(); cases.len()].join("\n"));
    for directory in directories {
        assert_asks(&origin, create(&node).envs(variables).env("HADOOP_CONF_DIR", directory));
    }
    assert_eq!(other.requests(), 0);
}

#[test]
fn the_usual_directory_is_read_unless_a_variable_names_another() {
    if !needs_root() {
        return;
    }
    private_mounts_with_fuse();
    let (sandbox, usual, named) = (Sandbox::new(), Origin::start(), Origin::start());
    sandbox.write("upper/hadoop/conf/hdfs-site.xml", site(&property(&address(&usual))));
    sandbox.write("own/etc/hadoop/hdfs-site.xml", site(&property(&address(&named))));
    sandbox.sh("mount -t overlay -o lowerdir=$PWD/upper:/etc overlay /etc").ok();
    let node = Node::start_in(sandbox, "");
    assert_asks(&usual, &mut create(&node));
    assert_asks(&usual, create(&node).env("HADOOP_HOME", "without-settings"));
    assert_asks(&named, create(&node).env("HADOOP_HOME", "own"));
    assert_asks(&named, create(&node).env("HADOOP_CONF_DIR", "own/etc/hadoop"));
}
