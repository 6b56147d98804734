//! Tests of the thread pool.

use std::sync::Barrier;

use super::super::thread_pool::ThreadPool;

#[test]
fn every_item_is_done_once_before_the_call_returns() {
    for (count, may_spin) in [(1, false), (2, true), (5, false)] {
        let threads = ThreadPool::new(count).unwrap();
        threads.allow_spinning(may_spin);
        for items in (0..40).cycle().take(2000) {
            let mut visits = vec![0; items];
            threads.for_each_mut(&mut visits, |visits| *visits += 1);
            assert_eq!(visits, vec![1; items]);
        }
    }
}

#[test]
fn sleeping_threads_all_wake_to_take_part() {
    let (threads, all_present) = (ThreadPool::new(4).unwrap(), Barrier::new(4));
    for _ in 0..200 {
        let mut is_leader = [false; 4];
        threads.for_each_mut(&mut is_leader, |flag| *flag = all_present.wait().is_leader());
        assert_eq!(is_leader.iter().filter(|&&flag| flag).count(), 1);
    }
}

#[test]
fn rows_come_with_their_numbers() {
    let (width, mut values) = (5000, vec![0; 11 * 5000]);
    ThreadPool::new(3).unwrap().for_rows(&mut values, width, |numbers, rows| {
        numbers.zip(rows.chunks_mut(width)).for_each(|(number, row)| row.fill(number));
    });
    assert!(values.iter().enumerate().all(|(index, &number)| number == index / width));
}
