//! Filter expressions. An input is an expression, a zero byte and a message's properties.

#![no_main]

use corestage_fuzz::plant;
use corestage_shards::filter::{Filter, FilterError};

const EXPRESSIONS: [&str; 8] = [
    "a = 1 and s = 'it''s' OR a <> 3 AND a >= 1",
    "a BETWEEN -1 AND 1L AND b NOT BETWEEN .5 AND 2e3",
    "s IN ('z', 'it''s', 'a') AND a NOT IN ('2')",
    "a IS NOT NULL /* and */ AND -- so\n none IS NULL",
    "NOT (t = TRUE AND s = FALSE) OR t <> NULL",
    "hex = 3.0 AND nan > 1e308 AND wide <= +12 AND b > a",
    "((((a < 9223372036854775807))))",
    "TagA || TagB",
];
const PROPERTIES: &str = "a=1;b=1.5;s=it's;t=TRUE;wide=１２;hex=0x1.8p1;nan=-NaN;pad= 2f ;";

libfuzzer_sys::fuzz_target!(init: plant("sql92", seeds()), |input: &[u8]| {
    let mut parts = input.splitn(2, |&byte| byte == 0);
    let expression = String::from_utf8_lossy(parts.next().unwrap_or_default());
    drop(Filter::tags(&expression));
    match Filter::sql(&expression) {
        Ok(filter) => _ = filter.admits_properties(parts.next().unwrap_or_default()),
        Err(FilterError::Invalid { at, .. }) => assert!(expression.is_char_boundary(at)),
        Err(_) => {}
    }
});

fn seeds() -> [String; EXPRESSIONS.len()] {
    let properties = PROPERTIES.replace('=', "\x01").replace(';', "\x02");
    EXPRESSIONS.map(|expression| format!("{expression}\0{properties}"))
}
