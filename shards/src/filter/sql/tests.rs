use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::DEPTH_MAX;
use crate::filter::{EXPRESSION_BYTES_MAX, Filter, FilterError};

const PROPERTIES: &str =
    "a=1;b=1.5;big=3000000000;s=it's;t=TRUE;wide=１２;hex=0x1.8p1;nan=-NaN;pad= 2f ;";

fn matches(expression: &str) -> bool {
    let properties = PROPERTIES.replace('=', "\x01").replace(';', "\x02");
    let filter = Filter::sql(expression).unwrap_or_else(|error| panic!("{expression}: {error}"));
    filter.admits_properties(properties.as_bytes())
}

fn check(matching: &[&str], not_matching: &[&str]) {
    for expression in matching {
        assert!(matches(expression), "{expression} should match");
    }
    for expression in not_matching {
        assert!(!matches(expression), "{expression} should not match");
    }
}

#[test]
fn operators_select_by_property() {
    check(
        &[
            "a = 1 and s = 'it''s'",
            "a = 2 OR a <> 3 AND a >= 1",
            "a BETWEEN -1 AND 1L",
            "a NOT BETWEEN 3 AND 2",
            "s IN ('z', 'it''s', 'a') AND a NOT IN ('2')",
            "a IS NOT NULL /* and */ AND -- so\n none IS NULL",
            "t = TRUE AND s = FALSE",
        ],
        &["a < 1", "A = 1", "NOT (a = 1)", "t", "TRUE = t"],
    );
}

#[test]
fn a_missing_property_is_unknown() {
    check(
        &[
            "none = 1 OR a = 1",
            "NOT (none = 1 AND a = 2)",
            "a <> none",
            "none = other",
        ],
        &[
            "none = 1",
            "none <> 1",
            "none <> a",
            "none NOT IN ('x')",
            "NOT (a > none)",
            "NOT none",
        ],
    );
}

#[test]
fn a_property_is_read_as_the_other_sides_type() {
    check(
        &[
            "b > 1.0",
            "b > a",
            "big > 2147483648",
            "wide = 12",
            "hex = 3.0",
            "nan > 1e308",
            "pad = 2.0",
        ],
        &["b > 1", "big > 1", "pad = 2", "wide = 12.0", "-a < 0"],
    );
}

#[test]
fn a_mismatch_fails_the_whole_expression_once_it_is_reached() {
    check(&["a = 1 OR s > 1"], &["s > 1 OR a = 1", "NOT (s > 1)"]);
}

#[test]
fn text_after_a_complete_condition_is_ignored() {
    check(
        &["a = 1 b ?", "a = 1 'b''", "a = 1)", "a = 1 + 1", "a = --1"],
        &["s LIKE 'it%'", "a = 01"],
    );
}

#[test]
fn invalid_expressions_are_refused() {
    for expression in [
        "",
        "1",
        "'a'",
        "-a",
        "a =",
        "a != 1",
        "a = 1 ?",
        "a = 'x",
        "a = 'x''",
        "(a = 1",
        "a = 1 /*",
        "a > 'x'",
        "a > TRUE",
        "a > 1 > 2",
        "a = NULL",
        "TRUE = 1",
        "1 IN ('1')",
        "a IN (1)",
        "a IN ()",
        "a BETWEEN 2 AND 1.5",
        "a > 0.0",
        "a > 1e999",
        "a > 9223372036854775808",
        "a IS 1",
        "a NOT NULL",
        "NOT 1",
    ] {
        let refusal = Filter::sql(expression);
        assert!(
            matches!(refusal, Err(FilterError::Invalid { .. })),
            "{expression}: {refusal:?}"
        );
    }
    let error = Filter::sql("a != 1").unwrap_err();
    assert_eq!(
        error.to_string(),
        "write <> instead of != at byte 2 of the expression"
    );
}

#[test]
fn length_and_depth_are_bounded() {
    let nested = |depth| format!("{}a = 1{}", "(".repeat(depth), ")".repeat(depth));
    assert!(matches(&nested(DEPTH_MAX)));
    assert!(matches(&format!("{}a = 1", "a = 2 OR ".repeat(7000))));
    for expression in [
        nested(DEPTH_MAX + 1),
        "NOT ".repeat(10_000),
        "-".repeat(EXPRESSION_BYTES_MAX),
        format!("a{}", "=a".repeat(30_000)),
        format!(
            "{}a{}",
            "(".repeat(50),
            format!("{})", "=a".repeat(50)).repeat(50)
        ),
    ] {
        assert_eq!(Filter::sql(&expression).unwrap_err(), FilterError::TooDeep);
    }
    let bytes = EXPRESSION_BYTES_MAX + 1;
    for compile in [Filter::sql, Filter::tags] {
        assert_eq!(
            compile(&"a".repeat(bytes)).unwrap_err(),
            FilterError::TooLong { bytes }
        );
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(0xC0DE), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_text_compiles_or_is_refused_at_a_place_within_it(
        expression in r"(a|é|'|''|0|1|\.|e|L|-|\+|/\*|\*/|\n| |\(|\)|,|=|<|>| NOT | AND | IN | BETWEEN ){0,12}",
        properties: Vec<u8>,
    ) {
        match Filter::sql(&expression) {
            Ok(filter) => _ = filter.admits_properties(&properties),
            Err(FilterError::Invalid { at, .. }) => prop_assert!(expression.is_char_boundary(at)),
            Err(other) => prop_assert!(false, "{other}"),
        }
    }

    #[test]
    fn any_property_is_on_at_most_one_side_of_a_number(value in r"[-+]?(0x)?[0-9a-fpé.\-]{0,24}") {
        let properties = format!("a\x01{value}\x02");
        let admits = |sql| Filter::sql(sql).unwrap().admits_properties(properties.as_bytes());
        prop_assert!(!(admits("a < 1.5") && admits("a >= 1.5")));
        prop_assert!(!admits("a < 1") || admits("a < 1.0"));
    }
}
