//! Cuts an expression into tokens, on demand, always taking the longest that fits.

use crate::filter::FilterError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token<'a> {
    Name(&'a str),
    /// What stands between the quotes, with inner quotes still doubled.
    Text(&'a str),
    Integer(&'a str),
    Float(&'a str),
    Not,
    And,
    Or,
    Between,
    In,
    Is,
    True,
    False,
    Null,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Plus,
    Minus,
    Comma,
    Open,
    Close,
    End,
}

const KEYWORDS: [(&str, Token); 9] = [
    ("NOT", Token::Not),
    ("AND", Token::And),
    ("OR", Token::Or),
    ("BETWEEN", Token::Between),
    ("IN", Token::In),
    ("IS", Token::Is),
    ("TRUE", Token::True),
    ("FALSE", Token::False),
    ("NULL", Token::Null),
];

/// A symbol comes before those that are its prefix.
const SYMBOLS: [(&str, Token); 11] = [
    ("<>", Token::NotEqual),
    ("<=", Token::LessOrEqual),
    (">=", Token::GreaterOrEqual),
    ("<", Token::Less),
    (">", Token::Greater),
    ("=", Token::Equal),
    ("+", Token::Plus),
    ("-", Token::Minus),
    (",", Token::Comma),
    ("(", Token::Open),
    (")", Token::Close),
];

pub(super) struct Lexer<'a> {
    text: &'a str,
    rest: &'a str,
    token_start: usize,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self {
            text,
            rest: text,
            token_start: 0,
        }
    }

    /// An error at the token that was read last.
    pub(super) fn error(&self, problem: &'static str) -> FilterError {
        FilterError::Invalid {
            at: self.token_start,
            problem,
        }
    }

    pub(super) fn next_token(&mut self) -> Result<Token<'a>, FilterError> {
        self.skip_blanks();
        self.token_start = self.text.len() - self.rest.len();
        match self.rest.as_bytes() {
            [] => Ok(Token::End),
            [b'\'', ..] => self.quoted(),
            [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => Ok(self.number()),
            [first, ..] if is_name_byte(first) => Ok(self.word()),
            [b'/', b'*', ..] => Err(self.error("a comment is not closed")),
            [b'!', b'=', ..] => Err(self.error("write <> instead of !=")),
            _ => self.symbol(),
        }
    }

    /// `--` opens a comment only if a line end follows. Otherwise it is two minus signs.
    fn skip_blanks(&mut self) {
        loop {
            self.rest = self.rest.trim_ascii_start();
            let comment = if let Some(inside) = self.rest.strip_prefix("--") {
                memchr::memchr2(b'\n', b'\r', inside.as_bytes()).map(|end| &inside[end..])
            } else {
                let inside = self.rest.strip_prefix("/*");
                inside.and_then(|inside| Some(inside.split_once("*/")?.1))
            };
            match comment {
                Some(after) => self.rest = after,
                None => return,
            }
        }
    }

    fn quoted(&mut self) -> Result<Token<'a>, FilterError> {
        let mut end = 0;
        while let Some(inside) = self.rest[end..].strip_prefix('\'')
            && let Some(length) = inside.find('\'')
        {
            end += length + 2;
        }
        if end == 0 {
            return Err(self.error("a string is not closed"));
        }
        Ok(Token::Text(&self.take(end)[1..end - 1]))
    }

    fn number(&mut self) -> Token<'a> {
        let bytes = self.rest.as_bytes();
        let digits_end = |from: usize| {
            from + bytes[from..]
                .iter()
                .take_while(|b| b.is_ascii_digit())
                .count()
        };
        let whole_end = digits_end(0);
        let mut end = whole_end;
        if bytes.get(end) == Some(&b'.') {
            end = digits_end(end + 1);
        }
        match bytes[end..] {
            [b'e' | b'E', b'0'..=b'9', ..] => end = digits_end(end + 1),
            [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] => end = digits_end(end + 2),
            _ => {}
        }
        if end > whole_end {
            return Token::Float(self.take(end));
        }
        // A zero is a whole token: it takes neither more digits nor a suffix.
        if bytes[0] == b'0' {
            return Token::Integer(self.take(1));
        }
        let digits = self.take(end);
        self.rest = self.rest.strip_prefix(['l', 'L']).unwrap_or(self.rest);
        Token::Integer(digits)
    }

    fn word(&mut self) -> Token<'a> {
        let word = self.take(self.rest.bytes().take_while(is_name_byte).count());
        KEYWORDS
            .iter()
            .find(|(keyword, _)| keyword.eq_ignore_ascii_case(word))
            .map_or(Token::Name(word), |&(_, token)| token)
    }

    fn symbol(&mut self) -> Result<Token<'a>, FilterError> {
        let (symbol, token) = SYMBOLS
            .into_iter()
            .find(|(symbol, _)| self.rest.starts_with(symbol))
            .ok_or_else(|| self.error("an unexpected character"))?;
        self.take(symbol.len());
        Ok(token)
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        taken
    }
}

fn is_name_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$')
}
