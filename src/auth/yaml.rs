//! YAML as a tree of texts, each with its line. A scalar stays as it was written: `00123456` is a
//! secret, not a number.

use std::collections::HashMap;
use std::fmt::Write;
use std::rc::Rc;

use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

/// An ACL file needs four.
const DEPTH_MAX: usize = 8;

/// What is wrong in a file. It never quotes the file, any part of which may be a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct Flaw {
    pub line: usize,
    pub problem: String,
}

pub struct Node {
    line: usize,
    content: Content,
}

enum Content {
    Null,
    Text(String),
    List(Vec<Rc<Node>>),
    /// Keys and values in turn.
    Map(Vec<Rc<Node>>),
}

pub fn parse(bytes: &[u8]) -> Result<Rc<Node>, Flaw> {
    let line_at = |at| 1 + memchr::memchr_iter(b'\n', &bytes[..at]).count();
    let not_text = |at| Flaw::new(line_at(at), "this is not text in UTF-8");
    let text = str::from_utf8(bytes).map_err(|error| not_text(error.valid_up_to()))?;
    // The scanner would take this byte for the end of the file.
    if let Some(at) = text.find('\0') {
        return Err(not_text(at));
    }
    let mut reader = Reader {
        parser: Parser::new_from_str(text.trim_start_matches('\u{feff}')),
        anchors: HashMap::new(),
    };
    let mut documents = reader.nodes(0)?.into_iter().filter(|it| !it.is_null());
    match (documents.next(), documents.next()) {
        (_, Some(second)) => Err(second.flaw("a second document begins")),
        (Some(only), _) => Ok(only),
        (None, _) => Ok(Rc::new(Node {
            line: 1,
            content: Content::Null,
        })),
    }
}

/// Any text as one scalar on one line, in ASCII.
pub fn quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => write!(quoted, "\\{character}"),
            ' '..='~' => write!(quoted, "{character}"),
            ..='\u{ffff}' => write!(quoted, "\\u{:04x}", u32::from(character)),
            _ => write!(quoted, "\\U{:08x}", u32::from(character)),
        }
        .expect("a string takes any text");
    }
    quoted + "\""
}

struct Reader<'a> {
    parser: Parser<std::str::Chars<'a>>,
    anchors: HashMap<usize, Rc<Node>>,
}

impl Reader<'_> {
    /// Up to the end of the list, map or stream that is open.
    fn nodes(&mut self, depth: usize) -> Result<Vec<Rc<Node>>, Flaw> {
        let mut nodes = Vec::new();
        loop {
            let (event, mark) = self.parser.next_token().map_err(|error| {
                // One of the scanner's messages quotes a character, after a colon.
                let cause = error.info().split(": `").next().unwrap_or_default();
                Flaw::new(error.marker().line(), format!("this is not YAML ({cause})"))
            })?;
            let line = mark.line();
            if depth > DEPTH_MAX {
                return Err(Flaw::new(line, "this is nested too deeply"));
            }
            let (content, anchor) = match event {
                Event::Scalar(text, style, anchor, _) => match (style, text.as_str()) {
                    (TScalarStyle::Plain, "" | "~" | "null" | "Null" | "NULL") => {
                        (Content::Null, anchor)
                    }
                    _ => (Content::Text(text), anchor),
                },
                Event::SequenceStart(anchor, _) => (Content::List(self.nodes(depth + 1)?), anchor),
                Event::MappingStart(anchor, _) => (Content::Map(self.nodes(depth + 1)?), anchor),
                Event::Alias(anchor) => {
                    let node = self.anchors.get(&anchor).cloned();
                    nodes.push(node.ok_or_else(|| Flaw::new(line, "an alias refers to itself"))?);
                    continue;
                }
                Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => return Ok(nodes),
                _ => continue,
            };
            let node = Rc::new(Node { line, content });
            self.anchors.insert(anchor, node.clone());
            nodes.push(node);
        }
    }
}

impl Flaw {
    fn new(line: usize, problem: impl Into<String>) -> Self {
        let problem = problem.into();
        Self { line, problem }
    }
}

impl Node {
    pub fn flaw(&self, problem: impl Into<String>) -> Flaw {
        Flaw::new(self.line, problem)
    }

    fn is_null(&self) -> bool {
        matches!(self.content, Content::Null)
    }

    pub fn text(&self) -> Result<&str, Flaw> {
        match &self.content {
            Content::Text(text) => Ok(text),
            _ => Err(self.flaw("a single value is expected here")),
        }
    }

    /// The items of a list, without the empty ones.
    pub fn items(&self) -> Result<impl Iterator<Item = &Node>, Flaw> {
        match &self.content {
            Content::List(items) => Ok(items.iter().map(Rc::as_ref).filter(|it| !it.is_null())),
            _ => Err(self.flaw("a list is expected here, with \"- \" before each item")),
        }
    }

    /// The value of each of a map's `keys`, unless it is empty. Any other key is a flaw, since to
    /// pass over a misspelt one could drop a denial.
    pub fn values<const N: usize>(&self, keys: [&str; N]) -> Result<[Option<&Node>; N], Flaw> {
        self.values_by(keys, |key, written| key == written)
    }

    /// Like [`values`](Self::values), where case, `_` and `-` do not count. RocketMQ reads an
    /// account's keys in this way, and no others.
    pub fn values_loosely<const N: usize>(
        &self,
        keys: [&str; N],
    ) -> Result<[Option<&Node>; N], Flaw> {
        self.values_by(keys, |key, written| {
            key.eq_ignore_ascii_case(&written.replace(['_', '-'], ""))
        })
    }

    fn values_by<const N: usize>(
        &self,
        keys: [&str; N],
        is_same: fn(&str, &str) -> bool,
    ) -> Result<[Option<&Node>; N], Flaw> {
        let expected = || format!("one of these keys is expected here: {}", keys.join(", "));
        let pairs = match &self.content {
            Content::Map(pairs) => pairs.as_chunks().0,
            Content::Null => &[],
            _ => return Err(self.flaw(expected())),
        };
        let mut values = [None; N];
        for [key, value] in pairs {
            let name = key.text()?;
            let place = keys.iter().position(|it| is_same(it, name));
            let place = place.ok_or_else(|| key.flaw(expected()))?;
            if values[place].replace(&**value).is_some() {
                return Err(key.flaw(format!("{} is set a second time", keys[place])));
            }
        }
        Ok(values.map(|value| value.filter(|it| !it.is_null())))
    }
}
