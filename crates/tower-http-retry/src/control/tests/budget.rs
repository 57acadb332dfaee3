use crate::control::budget::Budget;

/// Spends all that there is.
fn retries(budget: &mut Budget) -> usize {
    let mut spend = || (budget.wait() < 1e-6).then(|| budget.spend());
    (0..100).map_while(|_| spend()).count()
}

#[test]
fn later_lines_of_an_origin_start_with_fewer_tokens() {
    let tokens = [1, 2, 4, 32].map(|nth| retries(&mut Budget::new(nth)));
    assert_eq!(tokens, [20, 10, 5, 1]);
}

#[test]
fn a_success_earns_less_under_load_and_twenty_tokens_are_the_most() {
    for (successes, is_under_load, expected) in [(10, false, 17), (10, true, 1), (99, false, 20)] {
        let mut budget = Budget::new(1);
        retries(&mut budget);
        (0..successes).for_each(|_| budget.earn(is_under_load));
        assert_eq!(retries(&mut budget), expected);
    }
}

#[test]
fn the_lines_of_an_origin_share_one_token_a_second() {
    let mut budget = Budget::new(1);
    retries(&mut budget);
    budget.advance(0.5, 4);
    assert_eq!(budget.wait(), 2.0);
    budget.advance(10.0, 4);
    assert_eq!(retries(&mut budget), 3);
}
