"""The underscored members that engine/ still calls, each on top of the public interface."""
# mypy: ignore-errors

from __future__ import annotations

from typing import Any

from xltrain.accel._types import ProcessInfo, RunOptions

Loaded = list[tuple[Any, int | None]]


class Adapters:
    _device = property(lambda self: self.device)
    _one_program = property(lambda self: self.one_program)
    _precisions = property(lambda self: self.precisions)

    def _start(self, launch):
        self.start(ProcessInfo(launch.world_size, launch.local_rank, launch.local_size))
        launch.join(self.backend)

    def _begin_run(self, peers, console):
        with self.running(RunOptions(console.say, console.warn)) as own:
            vars(self).update(vars(own))
        self._peers, self._steppers = peers, {}

    def _devices(self, world_size):
        return self.hosts * self.local_devices if self.one_program else world_size

    def _describe(self):
        return self.describe()

    def _gradient_group(self, peers):
        return peers.another_group(self.gradient_backend)

    def _place(self, task):
        self.place(task)

    def _load(self, batches, sizes, same_shapes):
        joined = False
        if self.one_program and self._peers.world_size > 1:
            from xltrain.accel._xla_hosts import share

            local_devices = self.local_devices if self.hosts > 1 else None
            self._turns = share(self._peers, batches, sizes, same_shapes, local_devices)
            batches, sizes, joined = self._turns.batches, self._turns.sizes, self._turns.joined
        return list(zip(self.send(batches, joined), sizes, strict=True))

    def _own_outputs(self, outputs):
        if not self.one_program or self._peers.world_size == 1:
            return outputs
        return [each for each, host in zip(outputs, self._turns.owners, strict=True) if host == self._peers.rank]

    def _prepare(self, step, precision, compile):
        return self.prepare(step, precision, compile)

    def _tune(self, optimizer, holding):
        step = self._steppers[optimizer] = self.stepper(optimizer, holding)
        return lambda hold: step(hold) or True

    def _step_unless(self, optimizer, hold, must):
        (self._steppers.get(optimizer) or self.stepper(optimizer, must, fuse=False))(hold)

    def _keep(self, value):
        return self.keep(value)

    def _norm(self, tensors):
        return self.norm(tensors)

    def _finish_step(self, training):
        self.finish_step(training)

    def _adopt(self, tensors):
        self.flush(tensors)

    def _flush(self):
        self.flush()

    def _to_host(self, tensors):
        return self.to_host(tensors)

    def _numbers(self, scalars):
        return self.read(scalars)

    def _seed(self, seed):
        self.generator.manual_seed(seed)

    def _generator_state(self):
        return self.generator.get_state()

    def _set_generator_state(self, state):
        self.generator.set_state(state)

    def _compiles(self):
        return self.report().compiles

    def _report(self):
        report = self.report()
        if report.compile_report is None:
            return {"compiles": 0}
        return {"compiles": report.compiles, "compile_report": report.compile_report}

    def _peak_memory(self):
        return self.report().peak_memory

    def _profiler_activities(self):
        return list(self.profiler_activities)
