//! Reads Apache's outcomes, as `Oracle.java` writes them, and checks our evaluator against each.

use std::collections::BTreeMap;
use std::error::Error;

use corestage_shards::filter::Filter;

const OUTCOMES: [&str; 5] = ["refused", "true", "false", "null", "failed"];

/// Agreement says little about an outcome that is rarer than this.
const SHARE_PERCENT_MIN: usize = 3;

fn main() -> Result<(), Box<dyn Error>> {
    let mut counts = BTreeMap::from(OUTCOMES.map(|outcome| (outcome, 0_usize)));
    let mut disagreements = 0_usize;
    for line in std::io::stdin().lines() {
        let line = line?;
        let [theirs, expression, properties] = line.split(' ').collect::<Vec<_>>()[..] else {
            return Err(format!("not a case: {line}").into());
        };
        let (expression, properties) = (unhex(expression)?, unhex(properties)?);
        *counts.get_mut(theirs).ok_or("an unknown outcome")? += 1;
        let ours = Filter::sql(&expression).map(|sql| sql.admits_properties(properties.as_bytes()));
        let expected = (theirs != "refused").then_some(theirs == "true");
        if ours.as_ref().ok() != expected.as_ref() {
            disagreements += 1;
            println!("Apache {theirs}, Corestage {ours:?}: {expression:?} on {properties:?}");
        }
    }

    let cases: usize = counts.values().sum();
    println!("{cases} cases, {disagreements} disagreements, outcomes {counts:?}");
    if disagreements > 0 {
        return Err("the evaluators disagree".into());
    }
    match counts
        .iter()
        .find(|&(_, count)| count * 100 <= cases * SHARE_PERCENT_MIN)
    {
        Some((outcome, _)) => Err(format!("too few cases end as {outcome}").into()),
        None => Ok(()),
    }
}

fn unhex(hex: &str) -> Result<String, Box<dyn Error>> {
    let mut bytes = Vec::new();
    for pair in hex.as_bytes().chunks(2) {
        bytes.push(u8::from_str_radix(str::from_utf8(pair)?, 16)?);
    }
    Ok(String::from_utf8(bytes)?)
}
