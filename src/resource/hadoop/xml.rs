//! Reads the `<property>` elements of a file as Hadoop's `Configuration` does.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use encoding_rs::{Encoding, UTF_8};
use regex_lite::Regex;
use roxmltree::{Document, Node, ParsingOptions};

use crate::error::{During, Fault, Result};
use crate::{text, user_files};

const MAX_FILES: usize = 32;
/// An XML declaration ends within so many bytes.
const DECLARATION_BYTES: usize = 200;

static EXTERNAL_ENTITY: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"<!ENTITY\s[^>]*?["']([^"'>]+)["']\s*>"#).expect("the pattern is a valid constant"));

pub struct Property {
    pub name: String,
    /// Hadoop takes an empty `<value>` for none, which leaves an earlier one in force.
    pub value: Option<String>,
    pub is_final: bool,
}

#[derive(Default)]
pub struct Contents {
    /// In order, with those of included files in their places.
    pub properties: Vec<Property>,
    /// Whether the root element is one that a configuration usually has. Hadoop accepts any.
    pub has_usual_root: bool,
    files: usize,
    /// It is the node's own file, so it and those that it includes are opened as the node sees them.
    is_nodes: bool,
}

impl Contents {
    pub fn read(path: &Path) -> Result<Self> {
        let is_nodes = super::chosen_directory().is_none() && path.parent() == Some(super::USUAL_DIRECTORY.as_ref());
        let mut contents = Self { is_nodes, ..Self::default() };
        contents.add_file(path)?;
        Ok(contents)
    }

    fn text_of(&mut self, path: &Path) -> Result<String> {
        self.files += 1;
        if self.files > MAX_FILES {
            return Err(Fault::other(format!("more than {MAX_FILES} files are included")));
        }
        let file = if self.is_nodes { fs_err::File::open(path)?.into_file() } else { user_files::open(path)? };
        text::read_encoded(file, path, |bytes| declared_encoding(bytes).unwrap_or(UTF_8))
    }

    fn is_file(&self, path: &Path) -> bool {
        if self.is_nodes { path.is_file() } else { user_files::is_file(path) }
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let xml = self.text_of(path)?;
        self.add_xml(&xml, path).during(|| format!("Invalid Hadoop configuration `{}`", path.display()))
    }

    fn add_xml(&mut self, xml: &str, path: &Path) -> Result<()> {
        // The parser borrows an entity's text, so every file that it might ask for is read beforehand.
        let mut entities = HashMap::new();
        for reference in EXTERNAL_ENTITY.captures_iter(xml).filter_map(|found| Some(found.get(1)?.as_str())) {
            if let Some(file) = Some(referenced(path, reference)).filter(|file| self.is_file(file)) {
                entities.insert(reference, self.text_of(&file));
            }
        }
        let resolve = |_: Option<&str>, reference: &str| {
            entities.get(reference).map(|text| text.as_deref().map_err(|fault| fault.message.clone())).transpose()
        };
        let options = ParsingOptions { allow_dtd: true, entity_resolver: Some(&resolve), ..Default::default() };
        let document = Document::parse_with_options(xml.trim_start(), options).map_err(Fault::other)?;
        let mut pending = vec![document.root_element()];
        while let Some(node) = pending.pop() {
            let href = node.attribute("href").filter(|_| node.has_tag_name("include"));
            let included = href.map(|href| referenced(path, href));
            if let Some(included) = included.filter(|file| self.is_file(file) || node.first_element_child().is_none()) {
                self.add_file(&included)?;
            } else if node.has_tag_name("property") {
                self.properties.extend(Property::of(node));
            } else {
                // Also the fallback of an include whose file is absent.
                pending.extend(node.children().rev());
            }
        }
        // The outermost file ends last, so its root is the one that counts.
        self.has_usual_root = ["configuration", "property"].contains(&document.root_element().tag_name().name());
        Ok(())
    }
}

impl Property {
    /// Hadoop skips a property that has no name.
    fn of(element: Node) -> Option<Self> {
        let text_in =
            |node: Node| -> String { node.children().filter(Node::is_text).filter_map(|it| it.text()).collect() };
        let field = |tag: &str| {
            let mut texts = element.children().filter(|child| child.has_tag_name(tag)).map(text_in);
            texts.rfind(|text| !text.is_empty()).or_else(|| element.attribute(tag).map(str::to_owned))
        };
        let is_final = field("final").is_some_and(|text| text == "true");
        Some(Self { name: field("name")?.trim().to_owned(), value: field("value"), is_final })
    }
}

/// The file that a path or a `file:` URL in the file `from` names.
fn referenced(from: &Path, reference: &str) -> PathBuf {
    let is_absolute_url = |_: &url::Url| reference.starts_with("file:/");
    let absolute = url::Url::parse(reference).ok().filter(is_absolute_url).and_then(|url| url.to_file_path().ok());
    absolute.unwrap_or_else(|| from.with_file_name(reference.trim_start_matches("file:")))
}

/// What `<?xml encoding="..."?>` names. A file in which that can be read as ASCII is not UTF-16, whatever it says.
fn declared_encoding(bytes: &[u8]) -> Option<&'static Encoding> {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(DECLARATION_BYTES)]);
    let (declaration, _) = start.trim_start().strip_prefix("<?xml")?.split_once("?>")?;
    let label = declaration.split_once("encoding")?.1.split(['"', '\'']).nth(1)?;
    Encoding::for_label(label.as_bytes()).filter(|encoding| encoding.is_ascii_compatible())
}
