# Copies a kernel with faults in it, each behind a switch of planted_test.cpp. A pattern that has stopped matching
# fails that test, since its fault is then not caught.
s/\blaunch_/launch_planted_/
/^nybble::gpu::Kernel /,$d

# Both kernels.
s/pipeline.full\[ring.index\].wait(ring.parity);/if (!has(kNoWaitForStage)) pipeline.full[ring.index].wait(ring.parity ^ has(kWrongStagePhase));/

# scaled_mma.cu
s/step \* Tile::kStepBlocks/(step ^ has(kWrongScaleColumn)) * Tile::kStepBlocks/
s/line + lane % 2 \* 8/line + (lane ^ has(kWrongScaleLane)) % 2 * 8/
s/pipeline.init(kWarps \* kWaveSize)/pipeline.init((kWarps - has(kEarlyRelease)) * kWaveSize)/

# tcgen05.cu
s/Scales::scales(x_scales, step)/Scales::scales(x_scales, step ^ has(kWrongScaleColumn))/
s/tcgen05::commit(&pipeline.empty\[ring.index\].state);/has(kEarlyRelease) ? pipeline.empty[ring.index].arrive() : &/
s/shared().drained\[buffer.index\].wait(/if (!has(kNoWaitForDrain)) &/
s/summed\[buffer.index\].wait(buffer.parity/& ^ has(kWrongSumPhase)/
s/tcgen05::wait_ld();/if (!has(kNoWaitForLoad)) &/
s/accumulate || step > 0/& || has(kStaleSums)/
