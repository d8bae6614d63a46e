//! Loops over long lists that let the core's other tasks run in between.
//!
//! They are for items that take a microsecond or so each. A list of up to [`ITEMS_AT_ONCE`] is done without a pause, so
//! short requests keep their order.

use std::convert::Infallible;

use corestage_shards::runtime;

pub const ITEMS_AT_ONCE: usize = 1024;

pub async fn try_each<T, E>(
    items: impl IntoIterator<Item = T>,
    mut visit: impl FnMut(T) -> Result<(), E>,
) -> Result<(), E> {
    for (done, item) in items.into_iter().enumerate() {
        if done > 0 && done % ITEMS_AT_ONCE == 0 {
            runtime::yield_if_needed().await;
        }
        visit(item)?;
    }
    Ok(())
}

pub async fn each<T>(items: impl IntoIterator<Item = T>, mut visit: impl FnMut(T)) {
    let visit = |item| {
        visit(item);
        Ok::<_, Infallible>(())
    };
    let Ok(()) = try_each(items, visit).await;
}

/// What `pick` makes of the items that it wants.
pub async fn filter_map<T, U>(
    items: impl IntoIterator<Item = T>,
    mut pick: impl FnMut(T) -> Option<U>,
) -> Vec<U> {
    let items = items.into_iter();
    // Growing would copy all that it has in one step.
    let mut picked = Vec::with_capacity(items.size_hint().0);
    each(items, |item| picked.extend(pick(item))).await;
    picked
}

pub async fn collect<T>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    filter_map(items, Some).await
}

/// The places of a table that may change meanwhile, by `push` and `swap_remove`. From the last to the first, an entry
/// that stays is never passed over. It may come twice, and a place may be gone by its turn.
pub fn places(len: usize) -> impl Iterator<Item = usize> {
    (0..len).rev()
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::future::poll_fn;
    use std::pin::pin;
    use std::time::Duration;

    use super::*;

    /// The most items that were visited between two pauses, if every slice is used up at once.
    fn longest_run(items: usize) -> usize {
        let measure = async move {
            let (run, mut longest) = (Cell::new(0), 0);
            let mut work = pin!(each(0..items, |item| {
                run.update(|it| it + 1);
                if item % ITEMS_AT_ONCE == 0 {
                    std::thread::sleep(Duration::from_millis(1));
                }
            }));
            poll_fn(|context| {
                let poll = work.as_mut().poll(context);
                longest = longest.max(run.take());
                poll
            })
            .await;
            longest
        };
        runtime::block_on(measure).unwrap()
    }

    #[test]
    fn only_a_long_list_is_interrupted() {
        assert_eq!(longest_run(ITEMS_AT_ONCE), ITEMS_AT_ONCE);
        assert!(longest_run(100 * ITEMS_AT_ONCE) < 100 * ITEMS_AT_ONCE);
    }
}
