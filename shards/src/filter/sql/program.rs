//! A condition in the form in which it is kept, and its evaluation.
//!
//! - A node takes eight bytes, and the operands of an operator lie side by side.
//! - A message's properties are scanned once, and each is read as a number at most once for each type.
//! - Logic has three values, with `None` for unknown. Operands are evaluated from the left and only
//!   as far as needed. That order is visible, because a [`Mismatch`] fails the whole expression.

use std::ops::Range;

use smallvec::SmallVec;

use super::expr::{Expr, Relation};
use super::value::{Mismatch, Number, Readings, Text, Value};
use crate::properties;

type Truth = Result<Option<bool>, Mismatch>;

/// Some of a program's nodes, or of its bytes. It has fewer of either than its expression has bytes.
#[derive(Clone, Copy, Debug)]
struct Span {
    start: u16,
    len: u16,
}

impl Span {
    fn new(start: usize, len: usize) -> Option<Self> {
        let (start, len) = (start.try_into().ok()?, len.try_into().ok()?);
        Some(Self { start, len })
    }

    fn range(self) -> Range<usize> {
        usize::from(self.start)..usize::from(self.start) + usize::from(self.len)
    }
}

/// A place in [`Program::names`].
#[derive(Clone, Copy, Debug)]
struct Name(u16);

/// As in [`Expr`].
#[derive(Clone, Copy, Debug)]
enum Node {
    Null,
    Bool(bool),
    Int(i32),
    /// A place in [`Program::wide_numbers`].
    Wide(u16),
    Text(Span),
    Property(Name),
    Bare(Name),
    Minus(Span),
    Not(Span),
    All(Span),
    Any(Span),
    Equal(Span),
    Order(Relation, Span),
    Between(Span),
    /// The members are texts, and sorted.
    In(Name, Span),
}

#[derive(Debug)]
pub(super) struct Program {
    root: Node,
    nodes: Vec<Node>,
    bytes: Vec<u8>,
    wide_numbers: Vec<Number>,
    /// Sorted.
    names: Vec<Span>,
}

impl Program {
    /// `None` if it is too large, which no expression of a legal length is.
    pub fn of(expr: &Expr) -> Option<Self> {
        let mut names = Vec::new();
        expr.add_names(&mut names);
        names.sort_unstable();
        names.dedup();
        let mut program = Self {
            root: Node::Null,
            nodes: Vec::new(),
            bytes: Vec::new(),
            wide_numbers: Vec::new(),
            names: Vec::with_capacity(names.len()),
        };
        for name in &names {
            let span = program.add_bytes(name.as_bytes())?;
            program.names.push(span);
        }
        program.root = program.add(expr)?;
        // Copied, since an allocator may keep the whole of a block that is shrunk.
        Some(Self {
            nodes: program.nodes.clone(),
            bytes: program.bytes.clone(),
            wide_numbers: program.wide_numbers.clone(),
            ..program
        })
    }

    fn add(&mut self, expr: &Expr) -> Option<Node> {
        let start = self.nodes.len();
        let operands = Span::new(start, expr.operands().len())?;
        self.nodes.resize(operands.range().end, Node::Null);
        for (at, operand) in (start..).zip(expr.operands()) {
            self.nodes[at] = self.add(operand)?;
        }
        Some(match expr {
            Expr::Null => Node::Null,
            Expr::Bool(truth) => Node::Bool(*truth),
            Expr::Number(Number::Int(int)) => Node::Int(*int),
            Expr::Number(wide) => {
                self.wide_numbers.push(*wide);
                Node::Wide((self.wide_numbers.len() - 1).try_into().ok()?)
            }
            Expr::Text(text) => Node::Text(self.add_bytes(text)?),
            Expr::Property(name) => Node::Property(self.name(name.as_bytes())?),
            Expr::Bare(name) => Node::Bare(self.name(name.as_bytes())?),
            Expr::Minus(_) => Node::Minus(operands),
            Expr::Not(_) => Node::Not(operands),
            Expr::All(_) => Node::All(operands),
            Expr::Any(_) => Node::Any(operands),
            Expr::Equal(_) => Node::Equal(operands),
            Expr::Order(relation, _) => Node::Order(*relation, operands),
            Expr::Between(_) => Node::Between(operands),
            Expr::In { name, members } => {
                for member in members {
                    let text = Node::Text(self.add_bytes(member)?);
                    self.nodes.push(text);
                }
                Node::In(
                    self.name(name.as_bytes())?,
                    Span::new(start, members.len())?,
                )
            }
        })
    }

    fn add_bytes(&mut self, bytes: &[u8]) -> Option<Span> {
        let span = Span::new(self.bytes.len(), bytes.len());
        self.bytes.extend_from_slice(bytes);
        span
    }

    fn name(&self, name: &[u8]) -> Option<Name> {
        let found = (self.names).binary_search_by(|it| self.bytes[it.range()].cmp(name));
        found.ok()?.try_into().ok().map(Name)
    }

    pub fn count_nodes(&self) -> usize {
        self.nodes.len() + 1
    }

    pub fn memory_bytes(&self) -> usize {
        let tables = size_of_val(&*self.wide_numbers) + size_of_val(&*self.names);
        size_of::<Self>() + size_of_val(&*self.nodes) + self.bytes.len() + tables
    }

    pub fn truth(&self, properties: &[u8]) -> Truth {
        let mut values = SmallVec::from_elem(None, self.names.len());
        for (name, value) in properties::pairs(properties) {
            if let Some(Name(at)) = self.name(name) {
                values[usize::from(at)] = Some((value, Readings::default()));
            }
        }
        let program = self;
        Evaluation { program, values }.truth(self.root)
    }
}

type Found<'a> = Option<(&'a [u8], Readings)>;

struct Evaluation<'a> {
    program: &'a Program,
    /// One message's value for each of the program's names.
    values: SmallVec<[Found<'a>; 4]>,
}

impl Evaluation<'_> {
    fn property(&self, name: Name) -> Option<Text<'_>> {
        let (bytes, readings) = self.values[usize::from(name.0)].as_ref()?;
        let readings = Some(readings);
        Some(Text { bytes, readings })
    }

    fn nodes(&self, span: Span) -> &[Node] {
        &self.program.nodes[span.range()]
    }

    fn truth(&self, node: Node) -> Truth {
        Ok(match node {
            Node::Bool(truth) => Some(truth),
            Node::Null | Node::Int(_) | Node::Wide(_) | Node::Text(_) | Node::Property(_) => None,
            // It gives no truth value, but its operand can fail.
            Node::Minus(_) => self.value(node).map(|_| None)?,
            Node::Bare(name) => self.property(name).map(|_| false),
            Node::Not(operand) => self.truth(self.nodes(operand)[0])?.map(|truth| !truth),
            Node::All(terms) => decide(false, self.nodes(terms).iter().map(|&it| self.truth(it)))?,
            Node::Any(terms) => decide(true, self.nodes(terms).iter().map(|&it| self.truth(it)))?,
            Node::Equal(sides) => {
                let sides = self.nodes(sides);
                match (self.value(sides[0])?, self.value(sides[1])?) {
                    (None, None) => Some(true),
                    (None, Some(_)) => None,
                    (Some(_), None) => Some(false),
                    (Some(left), Some(right)) => Some(left.equals(right)?),
                }
            }
            Node::Order(relation, sides) => {
                let sides = self.nodes(sides);
                self.test(self.value(sides[0])?, relation, sides[1])?
            }
            Node::Between(parts) => {
                let parts = self.nodes(parts);
                let value = self.value(parts[0])?;
                let tests = [Relation::GreaterOrEqual, Relation::LessOrEqual].into_iter();
                let test = |(relation, &bound)| self.test(value, relation, bound);
                decide(false, tests.zip(&parts[1..]).map(test))?
            }
            Node::In(name, members) => self.property(name).map(|text| {
                let order = |member: &Node| match member {
                    Node::Text(span) => self.program.bytes[span.range()].cmp(text.bytes),
                    _ => std::cmp::Ordering::Less,
                };
                self.nodes(members).binary_search_by(order).is_ok()
            }),
        })
    }

    fn value(&self, node: Node) -> Result<Option<Value<'_>>, Mismatch> {
        Ok(match node {
            Node::Int(int) => Some(Value::Number(Number::Int(int))),
            Node::Wide(at) => Some(Value::Number(self.program.wide_numbers[usize::from(at)])),
            Node::Text(span) => Some(Value::Text(Text {
                bytes: &self.program.bytes[span.range()],
                readings: None,
            })),
            Node::Property(name) => self.property(name).map(Value::Text),
            Node::Minus(operand) => self.value(self.nodes(operand)[0])?.and_then(Value::negated),
            _ => self.truth(node)?.map(Value::Bool),
        })
    }

    fn test(&self, left: Option<Value<'_>>, relation: Relation, right: Node) -> Truth {
        let Some(left) = left else { return Ok(None) };
        let Some(right) = self.value(right)? else {
            return Ok(None);
        };
        Ok(Some(relation.holds(left.order(right)?)))
    }
}

/// AND, which the first false term decides, or OR, which the first true term decides.
fn decide(decisive: bool, terms: impl Iterator<Item = Truth>) -> Truth {
    let mut undecided = Some(!decisive);
    for term in terms {
        match term? {
            Some(truth) if truth == decisive => return Ok(Some(decisive)),
            Some(_) => {}
            None => undecided = None,
        }
    }
    Ok(undecided)
}

#[cfg(test)]
mod tests {
    use crate::filter::{EXPRESSION_BYTES_MAX, Filter};

    #[test]
    fn a_long_expression_takes_less_than_twice_its_text() {
        let terms = Vec::from_iter((0..3000).map(|id| format!("shop = 'n{id:05}'")));
        let text = terms.join(" OR ");
        let filter = Filter::sql(&text).unwrap();
        assert!(filter.memory_bytes() < 2 * text.len());
        assert!(filter.admits_properties(b"shop\x01none\x02shop\x01n02999"));
        assert!(!filter.admits_properties(b"shop\x01n02999\x02shop\x01none"));
    }

    #[test]
    fn the_densest_expressions_of_a_legal_length_compile() {
        let chain = format!("({})OR", ["a"; 60].join("="));
        for (start, part, end) in [
            ("", &*chain, " a"),
            ("a IN(''", ",''", ")"),
            ("a='", "x", "'"),
        ] {
            let count = (EXPRESSION_BYTES_MAX - start.len() - end.len()) / part.len();
            Filter::sql(&format!("{start}{}{end}", part.repeat(count))).unwrap();
        }
    }
}
