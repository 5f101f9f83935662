//! Every collective on verbs, few enough times for an emulated machine.

use fanfold::{Communicator, Encryption};
use fanfold_tests::held::Memory::{Buffer, Slice};
use fanfold_tests::model::{Case, FORMS};
use fanfold_tests::ranks::TIMEOUT;

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn every_collective_matches_the_model_in_frames_that_are_inline_copied_lent_or_sealed() {
    let plain = [(3, Slice(0)), (5_000, Slice(1)), (30_000, Buffer)];
    for (encryption, cases) in [(Encryption::Off, &plain[..]), (Encryption::Always, &[(10_000, Buffer)])] {
        let builder = Communicator::builder().transports("rdma").encryption(encryption).timeout(TIMEOUT);
        let comms = builder.local(3).wait().unwrap();
        for (turn, &form) in FORMS.iter().enumerate() {
            for &(count, memory) in cases {
                Case { root: turn % 3, ..Case::new(form, 3, count, memory) }.check(&comms);
            }
        }
    }
}
