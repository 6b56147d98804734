use crynux_tests::Launch;

use crate::stand_ins::{Rig, assert_exit};

const OPERATIONS: usize = 8;
/// One element, sizes that no rank count divides, and one of several rounds through shared memory.
const SIZES: [u64; 5] = [1, 28, 4100, 262_148, 9_000_004];

fn bench() -> Launch {
    Launch::new("bench").arg("collectives")
}

#[test]
fn every_collective_gives_known_values_on_one_to_five_ranks() {
    let sizes = SIZES.map(|size| size.to_string()).join(",");
    for ranks in 1..=5 {
        let report =
            bench().on_cpu(ranks).option("--sizes", &sizes).option("--repeats", "1").json();
        let results = report["results"].as_array().unwrap();
        assert_eq!(results.len(), OPERATIONS * SIZES.len());
        for (result, size) in results.iter().zip(SIZES.iter().cycle()) {
            assert_eq!(result["wrong_elements"], serde_json::json!(vec![0; ranks]), "{result}");
            // A size is rounded to whole elements for each rank.
            let bytes = result["bytes"].as_u64().unwrap();
            assert!(bytes.abs_diff(*size) < 4 * ranks as u64, "{size} became {result}");
        }
        assert_eq!(report["all_reduce_in_halves"].as_array().unwrap().len(), SIZES.len());
    }
}

#[test]
fn a_wrong_value_is_an_error_that_names_the_collective() {
    let rig = Rig::new(&[]);
    let launch = bench().on_cpu(2).option("--rank-program", rig.path("rank"));
    let finished = launch.option("--operations", "all-to-all").option("--sizes", "1K").finish();
    assert_exit(&finished, 5, &["all-to-all of 1024 bytes left 1 wrong value on rank 0"]);
    assert!(finished.stdout.contains("busbw"), "{}", finished.stdout);
}
