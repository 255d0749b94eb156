//! loopgroup.

fn main() {
    contestant::run(|order| order.unsupported())
}
