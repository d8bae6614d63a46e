//! The grammar and its type rules, one method per level of precedence, loosest first.
//!
//! The parser reads one token ahead and no further. Like Apache's, it stops without complaint at
//! the first token that cannot continue a complete condition, so `a = 1 b` means `a = 1`.

use super::DEPTH_MAX;
use super::expr::{Expr, Relation};
use super::lexer::{Lexer, Token};
use super::value::Number;
use crate::filter::FilterError;

type Parsed<T = Expr> = Result<T, FilterError>;

pub(super) fn parse(text: &str) -> Parsed {
    let mut lexer = Lexer::new(text);
    let next = lexer.next_token()?;
    let mut parser = Parser {
        lexer,
        next,
        depth: 0,
    };
    let expr = parser.any()?;
    parser.condition(expr)
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    next: Token<'a>,
    /// How many parentheses and prefix operators are open.
    depth: usize,
}

impl Parser<'_> {
    fn any(&mut self) -> Parsed {
        self.run_of(Token::Or, Self::all, Expr::Any)
    }

    fn all(&mut self) -> Parsed {
        self.run_of(Token::And, Self::equality, Expr::All)
    }

    fn run_of(
        &mut self,
        separator: Token,
        term: fn(&mut Self) -> Parsed,
        join: fn(Vec<Expr>) -> Expr,
    ) -> Parsed {
        let first = term(self)?;
        if self.next != separator {
            return Ok(first);
        }
        let mut terms = vec![self.condition(first)?];
        while self.accept(separator)? {
            let next = term(self)?;
            terms.push(self.condition(next)?);
        }
        Ok(join(terms))
    }

    fn equality(&mut self) -> Parsed {
        let mut left = self.comparison()?;
        loop {
            left = if self.accept(Token::Equal)? {
                self.equal_to(left)?
            } else if self.accept(Token::NotEqual)? {
                self.equal_to(left)?.negated_if(true)
            } else if self.accept(Token::Is)? {
                let negated = self.accept(Token::Not)?;
                self.expect(Token::Null, "expected NULL")?;
                Expr::Equal(Box::new([left, Expr::Null])).negated_if(negated)
            } else {
                return Ok(left);
            };
            // This loop is the one place where the tree grows deeper without the parser recursing.
            if left.height() > DEPTH_MAX {
                return Err(FilterError::TooDeep);
            }
        }
    }

    fn equal_to(&mut self, left: Expr) -> Parsed {
        match [left, self.comparison()?] {
            [Expr::Null, _] | [_, Expr::Null] => {
                Err(self.lexer.error("NULL cannot be compared; write IS NULL"))
            }
            [Expr::Bool(_), Expr::Number(_) | Expr::Text(_)] => Err(self
                .lexer
                .error("TRUE and FALSE cannot be compared with a number or string")),
            sides => Ok(Expr::Equal(Box::new(sides))),
        }
    }

    fn comparison(&mut self) -> Parsed {
        let mut left = self.unary()?;
        loop {
            left = match self.next {
                Token::Less => self.ordering(left, Relation::Less)?,
                Token::LessOrEqual => self.ordering(left, Relation::LessOrEqual)?,
                Token::Greater => self.ordering(left, Relation::Greater)?,
                Token::GreaterOrEqual => self.ordering(left, Relation::GreaterOrEqual)?,
                Token::Not | Token::Between | Token::In => self.membership(left)?,
                _ => return Ok(left),
            };
        }
    }

    fn ordering(&mut self, left: Expr, relation: Relation) -> Parsed {
        let left = self.ordered(left)?;
        self.advance()?;
        Ok(Expr::Order(relation, Box::new([left, self.bound()?])))
    }

    fn membership(&mut self, left: Expr) -> Parsed {
        let negated = self.accept(Token::Not)?;
        let test = if self.accept(Token::Between)? {
            self.between(left, negated)?
        } else {
            self.expect(Token::In, "expected BETWEEN or IN")?;
            self.list(left)?
        };
        Ok(test.negated_if(negated))
    }

    fn between(&mut self, value: Expr, negated: bool) -> Parsed {
        let value = self.ordered(value)?;
        let low = self.bound()?;
        self.expect(Token::And, "expected AND")?;
        let high = self.bound()?;
        if let (false, Expr::Number(low), Expr::Number(high)) = (negated, &low, &high)
            && low.compare(*high).is_gt()
        {
            return Err(self
                .lexer
                .error("the bounds of BETWEEN are in the wrong order"));
        }
        Ok(Expr::Between(Box::new([value, low, high])))
    }

    fn list(&mut self, left: Expr) -> Parsed {
        let Expr::Property(name) = left else {
            return Err(self.lexer.error("IN needs a property name on its left"));
        };
        self.expect(Token::Open, "expected an opening parenthesis")?;
        let mut members = Vec::new();
        loop {
            let Token::Text(quoted) = self.next else {
                return Err(self.lexer.error("expected a quoted string"));
            };
            members.push(unquote(quoted));
            self.advance()?;
            if !self.accept(Token::Comma)? {
                break;
            }
        }
        self.expect(Token::Close, "expected a comma or a closing parenthesis")?;
        members.sort_unstable();
        Ok(Expr::In {
            name,
            members: members.into(),
        })
    }

    fn bound(&mut self) -> Parsed {
        let bound = self.unary()?;
        self.ordered(bound)
    }

    fn unary(&mut self) -> Parsed {
        match self.next {
            Token::Plus => self.nested(Self::unary),
            Token::Minus => Ok(Expr::Minus(Box::new(self.nested(Self::unary)?))),
            Token::Not => {
                let operand = self.nested(Self::unary)?;
                Ok(self.condition(operand)?.negated_if(true))
            }
            Token::Open => {
                let inner = self.nested(Self::any)?;
                self.expect(Token::Close, "expected a closing parenthesis")?;
                Ok(inner)
            }
            _ => self.atom(),
        }
    }

    /// Steps over the token that opens a level and parses what it holds.
    fn nested(&mut self, inner: fn(&mut Self) -> Parsed) -> Parsed {
        if self.depth == DEPTH_MAX {
            return Err(FilterError::TooDeep);
        }
        self.advance()?;
        self.depth += 1;
        let expr = inner(self);
        self.depth -= 1;
        expr
    }

    fn atom(&mut self) -> Parsed {
        let atom = match self.next {
            Token::Name(name) => Expr::Property(name.into()),
            Token::Text(quoted) => Expr::Text(unquote(quoted)),
            Token::True => Expr::Bool(true),
            Token::False => Expr::Bool(false),
            Token::Null => Expr::Null,
            Token::Integer(digits) => match digits.parse::<i64>() {
                Ok(long) => Expr::Number(long.try_into().map_or(Number::Long(long), Number::Int)),
                Err(_) => return Err(self.lexer.error("an integer does not fit in 64 bits")),
            },
            Token::Float(digits) => match digits.parse::<f64>() {
                Ok(double) if double > 0.0 && double.is_finite() => {
                    Expr::Number(Number::Double(double))
                }
                _ => {
                    return Err(self
                        .lexer
                        .error("a floating-point number is zero or out of range"));
                }
            },
            _ => return Err(self.lexer.error("expected a property name or a value")),
        };
        self.advance()?;
        Ok(atom)
    }

    /// Admits `expr` where a truth value is needed.
    fn condition(&self, expr: Expr) -> Parsed {
        match expr {
            Expr::Property(name) => Ok(Expr::Bare(name)),
            Expr::Number(_) | Expr::Text(_) | Expr::Minus(_) => Err(self
                .lexer
                .error("expected a condition, not a number or string")),
            _ => Ok(expr),
        }
    }

    /// Admits `expr` on either side of `<`, `>` or BETWEEN.
    fn ordered(&self, expr: Expr) -> Parsed {
        match expr {
            Expr::Property(_) | Expr::Number(_) | Expr::Minus(_) => Ok(expr),
            _ => Err(self
                .lexer
                .error("only numbers and properties can be ordered")),
        }
    }

    fn advance(&mut self) -> Parsed<()> {
        self.next = self.lexer.next_token()?;
        Ok(())
    }

    fn accept(&mut self, token: Token) -> Parsed<bool> {
        let found = self.next == token;
        if found {
            self.advance()?;
        }
        Ok(found)
    }

    fn expect(&mut self, token: Token, problem: &'static str) -> Parsed<()> {
        if self.accept(token)? {
            Ok(())
        } else {
            Err(self.lexer.error(problem))
        }
    }
}

fn unquote(quoted: &str) -> Box<[u8]> {
    quoted.replace("''", "'").into_bytes().into()
}
