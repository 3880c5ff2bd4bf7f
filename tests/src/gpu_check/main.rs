//! Checks and measures rondel on a real GPU. `cargo xtask gpu` packs it with the conformance cases.
//!
//! Its arguments pick parts: `libraries` (which needs no GPU), `kernels`, `conformance`, `ring`,
//! `nccl`, `nccl-shared` and `measure`. Without any, all run.
#![forbid(unsafe_code)]

mod measure;
mod nccl;

use std::process::{Command, ExitCode};
use std::sync::LazyLock;
use std::time::Instant;

use rondel_cuda::{Compiler, Platform};
use rondel_graph_mgr::{Algorithm, Session};
use rondel_nccl::Nccl;
use rondel_status::{Result, bail, ensure};
use rondel_tensor::DType;
use rondel_tests::gpu;

const PARTS: [&str; 7] =
    ["libraries", "kernels", "conformance", "ring", "nccl", "nccl-shared", "measure"];

fn main() -> ExitCode {
    let given: Vec<String> = std::env::args().skip(1).collect();
    let parts = if given.is_empty() {
        PARTS.into()
    } else {
        Vec::from_iter(given.iter().map(String::as_str))
    };
    let platform = LazyLock::new(Platform::open);
    let mut status = ExitCode::SUCCESS;
    for part in parts {
        let start = Instant::now();
        let platform = || Result::clone(&platform);
        let outcome = match part {
            "libraries" => libraries(),
            "kernels" => platform().and_then(|platform| kernels(&platform)),
            "conformance" => platform().and_then(|platform| conformance(&platform)),
            "ring" => platform().and_then(|platform| ring(&platform)),
            "nccl" => platform().and_then(|platform| nccl::on_distinct_cards(&platform)),
            "nccl-shared" => shared_card(),
            "nccl-shared-here" => platform().and_then(|platform| nccl::on_one_card(&platform)),
            "measure" => platform().and_then(|platform| measure::all(&platform)),
            _ => Err(rondel_status::status!(InvalidArgument, "the parts are {}", PARTS.join(", "))),
        };
        match outcome {
            Ok(()) => println!("{part}: ok, in {:.1?}", start.elapsed()),
            Err(error) => {
                println!("{part}: FAILED: {error}");
                status = ExitCode::FAILURE;
            }
        }
    }
    status
}

fn libraries() -> Result<()> {
    let compiler = Compiler::open()?;
    let oldest = compiler.architectures().iter().copied().find(|&known| known >= 70).unwrap_or(70);
    for &dtype in Compiler::TYPES {
        let ptx = compiler.ptx(dtype, oldest)?;
        let start = Instant::now();
        ensure!(
            ptx.matches(".entry run_").count() == 3,
            Internal,
            "the PTX for {dtype} lacks a kernel"
        );
        let bytes = compiler.image(dtype, 90)?.len();
        println!(
            "{dtype}: PTX for compute_{oldest}; {bytes} bytes for sm_90, in {:.1?}",
            start.elapsed()
        );
    }
    for (driver, architecture) in [(13, 70), (12, 90)] {
        match Compiler::for_card(driver, architecture) {
            Ok(compiler) => drop(compiler.image(DType::F32, architecture)?),
            Err(error) => ensure!(error.message().contains("nvrtc-cu12"), Internal, "{error}"),
        }
    }
    let nccl = format!("{:?}", Nccl::open()?);
    ensure!(nccl.contains("for CUDA"), Internal, "{nccl} does not say which CUDA it needs");
    println!("{nccl}: every symbol resolves");
    Ok(())
}

fn tally(what: &str, count: usize, faults: &[String]) -> Result<()> {
    for fault in faults {
        println!("{fault}");
    }
    println!("{what}: passed {} of {count}", count - faults.len());
    ensure!(count > 0 && faults.is_empty(), Internal, "{} of {count} failed", faults.len());
    Ok(())
}

fn kernels(platform: &Platform) -> Result<()> {
    println!("{} cards, the first an {}", platform.cards(), platform.gpu(0, "gpu")?.model());
    let (count, faults) = gpu::kernels::compare(platform, true);
    tally("kernels beside the CPU's", count, &faults)
}

fn conformance(platform: &Platform) -> Result<()> {
    let cases = rondel_tests::cases();
    let pass = |what: &str, optimize: bool, algorithm: Algorithm| {
        let mut faults = Vec::new();
        for case in &cases {
            let runtime = gpu::runtime(platform, case.cpus()).algorithm(algorithm).build()?;
            let outcome =
                case.check(Session::builder().runtime(runtime).on_gpus(true).optimize(optimize));
            faults.extend(outcome.err().map(|fault| format!("{}: {fault}", case.name())));
        }
        tally(what, cases.len(), &faults)
    };
    pass("cases, optimised", true, Algorithm::Auto).and(pass(
        "cases as written, on the ring",
        false,
        Algorithm::Ring,
    ))
}

fn ring(platform: &Platform) -> Result<()> {
    for (size, rows) in [(1, 5), (2, 1), (3, 5000), (4, 100_001)] {
        let runtime = gpu::runtime(platform, size).algorithm(Algorithm::Ring).build()?;
        let executor = runtime.services().get().expect("a collective executor");
        let members: Vec<_> =
            runtime.client().devices()[1..].iter().map(|device| (&*executor, device)).collect();
        gpu::collectives::compare(&members, rows, true)?;
    }
    Ok(())
}

/// NCCL reads its settings once, so two ranks on one card get a process of their own.
fn shared_card() -> Result<()> {
    let run = |program| {
        Command::new(program)
            .arg("nccl-shared-here")
            .env("NCCL_MULTI_RANK_GPU_ENABLE", "1")
            .status()
    };
    match std::env::current_exe().and_then(run) {
        Ok(status) if status.success() => Ok(()),
        outcome => bail!(Internal, "its process ended with {outcome:?}"),
    }
}
